"""vLLM's weight-transfer back end "pagewell", which loads whole versions of a trainer's offers."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload

import pagewell
from pagewell._base import arguments

_log = logging.getLogger("vllm.pagewell")


@dataclasses.dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    names: list[str]
    """The trainer's offers, one for each rank."""
    timeout: float = 60
    """Seconds to wait for the names, and for a version."""
    stay_attached: bool = True
    """Saves mapping the pages for each update. Meanwhile the trainer cannot pause them."""
    in_place: bool = False
    """Copies straight into the parameters, without vLLM's layerwise reload and what that does to them afterwards."""

    def __post_init__(self) -> None:
        if not (isinstance(self.names, list | tuple) and self.names):
            raise ValueError(f"names={self.names!r} is not a list of offers. Give one for each rank, as in ['policy'].")
        arguments.seconds(self.timeout)
        arguments.flag("stay_attached", self.stay_attached)
        arguments.flag("in_place", self.in_place)


@dataclasses.dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int | None = None
    """The one to wait for. None takes the present one."""

    def __post_init__(self) -> None:
        if self.version is not None and not (type(self.version) is int and self.version > 0):
            raise ValueError(f"version={self.version!r} is not a version. Give the trainer's `offer.version`.")


class WeightReader(base.WeightTransferEngine):  # type: ignore[misc]
    """A whole reload is one `receive_weights`, since vLLM goes on reading the tensors until it finishes the reload."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    _settings: InitInfo | None = None
    _ranks: pagewell.Ranks | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if init_info.in_place and (self.model_config.quantization or getattr(self.model_config, "is_moe", False)):
            raise ValueError("in_place would skip the quantising or repacking of the new weights. Leave it out.")
        self._settings, self._ranks = init_info, None

    def start_weight_update(self) -> None:
        if self._settings is None:
            raise RuntimeError("no offer is named yet. Call init_weight_transfer_engine with {'names': [...]} first.")

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self.start_weight_update()
        settings, wanted = self._settings, update_info.version
        assert settings is not None
        if wanted is None and self.parallel_config.world_size > 1:
            raise ValueError("several workers could each read another version. Give update_info a 'version'.")
        ranks, self._ranks = self._ranks, None
        if ranks is None or any(part.ended for part in ranks.parts):
            del ranks  # The memory of a trainer that has ended goes back before the wait for a new one.
            ranks = pagewell.attach_ranks(settings.names, wait=True, timeout=settings.timeout)
        try:
            with ranks.read(newer_than=(wanted or 1) - 1, timeout=settings.timeout) as version:
                if wanted not in (None, version):
                    raise RuntimeError(
                        f"cannot load version {wanted} of {settings.names[0]!r}: the trainer is at {version} already. "
                        "The weights are as they were. Ask for that version."
                    )
                self._load(ranks.gather(self.device), settings.in_place)
            if settings.stay_attached:
                self._ranks = ranks
        finally:
            del ranks  # Or a traceback would keep it mapped.

    @torch.no_grad()
    def _load(self, weights: Any, in_place: bool) -> None:
        with contextlib.nullcontext() if in_place else self._reloading():
            try:
                loaded = self.model.load_weights(weights)
            except Exception as error:
                raise RuntimeError(
                    f"vLLM could not load the offer ({error!r}). Some of its weights may be new and others old, so "
                    "update again before generating. Publish the model itself, without a wrapper such as DDP or PEFT."
                ) from error
        # vLLM's reload gives the same warning. A trainer may offer only what it trains.
        if (
            in_place
            and loaded
            and (missing := [name for name, _ in self.model.named_parameters() if name not in loaded])
        ):
            _log.warning("The offer lacks %d weights, such as %s. They are as they were.", len(missing), missing[0])

    @contextlib.contextmanager
    def _reloading(self) -> Iterator[None]:
        """Until it ends the model's parameters are on the meta device, so it ends whatever happens."""
        with contextlib.ExitStack() as stack:
            if hasattr(reload, "start_reload"):
                reload.start_reload(self.model)
                stack.callback(reload.finish_reload, self.model, self.model_config, self.device)
            else:
                from vllm.config import set_current_vllm_config

                stack.enter_context(set_current_vllm_config(self.vllm_config))
                reload.initialize_layerwise_reload(self.model)
                stack.callback(reload.finalize_layerwise_reload, self.model, self.model_config)
            yield

    def finish_weight_update(self) -> None:
        """`receive_weights` has left nothing to do."""

    def shutdown(self) -> None:
        self._ranks = None

    @staticmethod
    def trainer_send_weights(iterator: object, trainer_args: object) -> NoReturn:
        """vLLM 0.26 demands this method of every back end."""
        raise TypeError(
            "this back end sends nothing. In the trainer, call pagewell.publish and write in offer.update()."
        )
