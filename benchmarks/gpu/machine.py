"""The step that describes the machine."""

from statistics import median

from benchmarks.gpu.job import Facts, Job
from mmexport.diagnostics import roofline
from mmexport.diagnostics.doctor import diagnosis
from mmexport.runtime.backends.cuda_memory import CudaMemory


def describe(job: Job) -> Facts:
    for line in diagnosis():
        yield {"doctor": [line]}
    memory = CudaMemory()
    yield {"bandwidth": median(roofline.bandwidth(memory) for _ in range(job.runs))}
