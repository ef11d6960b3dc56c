import jax
import rounds
from jax import numpy

mix = jax.jit(lambda array, other, step: array * 1664525 + other[::-1] + step)


def compute():
    arrays = [numpy.arange(2**25, dtype=numpy.uint32) + number for number in range(8 * rounds.gibibytes())]
    for step in range(4):
        for number in range(len(arrays)):
            arrays[number] = mix(arrays[number], arrays[number - 1], numpy.uint32(step)).block_until_ready()
    return sum(int(array.sum()) for array in arrays)


rounds.repeat(compute)
