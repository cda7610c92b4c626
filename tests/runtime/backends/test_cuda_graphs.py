"""Capturing a CUDA graph while another thread uses the GPU, as a Tower beside a Pipeline does."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mmexport.runtime.backends.cuda_memory import CudaGraph, CudaMemory


def test_another_thread_may_allocate_during_a_capture(stand_in_gpu):
    ours, theirs, tensors = CudaMemory(), CudaMemory(), []
    with ThreadPoolExecutor(1) as thread:
        CudaGraph(ours, lambda: tensors.append(thread.submit(theirs.allocate, (4,), "i4").result()))
    assert tensors[0].read().tolist() == [0] * 4


def test_the_stand_in_stops_the_capturing_thread_from_allocating(stand_in_gpu):
    memory = CudaMemory()
    with pytest.raises(AssertionError):
        CudaGraph(memory, lambda: memory.allocate((4,), np.int32))


def test_garbage_is_collected_only_after_the_last_of_two_captures(stand_in_gpu):
    second_began, first_ended, was_enabled = threading.Event(), threading.Event(), []

    def second():
        second_began.set()
        assert first_ended.wait(60)
        was_enabled.append(gc.isenabled())

    def first():
        thread.submit(CudaGraph, other, second)
        assert second_began.wait(60)

    other = CudaMemory()
    with ThreadPoolExecutor(1) as thread:
        CudaGraph(CudaMemory(), first)
        first_ended.set()
    assert (was_enabled, gc.isenabled()) == ([False], True)
