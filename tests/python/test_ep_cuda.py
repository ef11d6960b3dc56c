"""Expert parallelism's streams, on the double of CUDA. It runs none of their kernels."""

import ctypes

from cuda_double import on_double, stalled


@on_double
def test_the_tensor_for_zero_copy_comes_after_the_calls_on_other_streams():
    import torch

    from pagewell import ep

    buffer = ep.Buffer(ep.local_groups(1)[0], 0, 2**22, low_latency_mode=True)
    side, caller = buffer.get_comm_stream(), torch.cuda.Stream()
    with stalled(ctypes.c_void_p(side.cuda_stream)):
        with torch.cuda.stream(side):
            buffer.low_latency_clean_mask_buffer()  # The one call that needs no kernel.
        with torch.cuda.stream(caller):
            assert caller.query()
            buffer.get_next_low_latency_combine_buffer((None, None, 4, 128, 2))
            assert not caller.query()
