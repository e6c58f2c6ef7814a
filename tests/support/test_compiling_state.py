"""What compiling does to the rest of the process."""

import gc
import threading

from nnf_trainer.support.process import compiling


def test_beside_another_thread_only_young_objects_are_collected_while_compiling():
    generations, done, before = set(), threading.Event(), gc.get_threshold()
    other = threading.Thread(target=done.wait)
    other.start()
    gc.callbacks.append(note := lambda phase, info: generations.add(info["generation"]))
    try:
        with compiling(), compiling():
            generations.clear()
            nodes = [[] for _ in range(len(gc.get_objects()))]
            seen = set(generations)
    finally:
        gc.callbacks.remove(note)
        done.set()
        other.join()
    assert nodes and seen and 2 not in seen and gc.get_threshold() == before
