import cupy
import rounds


def compute():
    arrays = [cupy.arange(2**25, dtype=cupy.uint32) + number for number in range(8 * rounds.gibibytes())]
    for step in range(4):
        for number in range(len(arrays)):
            arrays[number] = arrays[number] * 1664525 + arrays[number - 1][::-1] + step
    return sum(int(array.sum()) for array in arrays)


print("total", cupy.cuda.runtime.memGetInfo()[1])
rounds.repeat(compute)
