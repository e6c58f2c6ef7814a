"""Gives eager PyTorch a program's random draws, so that no draw depends on which steps are compiled."""

import ctypes
import functools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..graph.attention import FEWEST_DRAWN_BY_LIBRARY
from ..graph.interpreter import MIX_FACTORS
from ..onnx_io import torch_calls
from ..onnx_io.torch_calls import Args, Kwargs
from ..support import trees
from ..support.private import interception
from ..support.private.autograd import CheckpointCall, all_saved_tensor_hooks
from ..support.private.dispatch import FakeTensorMode, OpOverload, dispatch_modes, is_composite
from ..support.private.objects import dispatch_mode_count
from .layers.attention_rnn import Layers
from .tracing import draws
from .tracing.tracer import Tracer

aten = torch.ops.aten

# The random operators of ATen that have no sampler. They run in torch, on a generator that we seed.
SEEDED = """_fused_dropout _sample_dirichlet _standard_gamma binomial cauchy cauchy_ geometric geometric_
    log_normal log_normal_ normal_functional poisson random random_ randperm rrelu_with_noise
    rrelu_with_noise_ rrelu_with_noise_functional""".split()  # noqa: SIM905
# On a GPU these draw their dropout inside a kernel, so `Layers` takes them apart, as it does for the tracer.
_LAYERS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention: torch.nn.functional.scaled_dot_product_attention,
    **{getattr(aten, name): getattr(torch, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
_TRACING = (Tracer, FakeTensorMode)
_SCRATCH = torch.empty(1, dtype=torch.int32, device="cpu")
_DEVICE_CHUNK = 1 << 23
_CHUNK = 1 << 16  # counters that are hashed together. They stay in the cache, and share their upper 16 bits


@contextmanager
def program_draws() -> Iterator[None]:
    """Inside, eager PyTorch draws what one run of the same code as a program would draw now.

    Like the program, it takes one seed from torch's CPU generator, and only if the code draws at all. The
    backward pass may come after the block, unless it draws or recomputes a reentrant checkpoint.
    """
    with _Draws(None).active():
        yield


def same_draws(seed: Tensor) -> AbstractContextManager[None]:
    """Inside, eager PyTorch draws the random numbers that an exported model draws from `seed`.

    Run the objective and its backward pass inside. Torch's generators end as they began, unless another
    thread has drawn meanwhile.
    """
    return same_draws_but(seed, ())


@contextmanager
def same_draws_but(seed: Tensor, undrawn: Container[int]) -> Iterator[None]:
    """Attention whose stream is among the `undrawn` runs without dropout."""
    on_cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        with _Draws(seed.tolist(), undrawn).active():
            yield
    finally:
        torch.cuda.set_rng_state_all(on_cuda)


class _Position(NamedTuple):
    """Says what the next random operator draws."""

    seed: Sequence[int]
    stream: int
    final_state: Tensor | None  # the one in which to leave torch's generator, if it is to be set


class _Draws:
    """Handles the random operators of one run.

    Each advances torch's CPU generator, and finds its stream by the state that the last one left. So code
    that rewinds the generator to repeat a draw, as checkpointing does, gets the same numbers again.
    """

    def __init__(self, seed: Sequence[int] | None, undrawn: Container[int] = ()) -> None:
        self._seed, self._undrawn = seed, undrawn
        self._positions: dict[bytes, _Position] = {}  # by the generator's state
        self._streams = 0  # how many have been used
        self._checkpoints = set(all_saved_tensor_hooks())  # those around the run will repeat all of it

    @contextmanager
    def active(self) -> Iterator[None]:
        _register_operators(len(draws.FOREIGN))
        try:
            with interception.intercepting(self._handle):
                yield
        finally:
            position = self._positions.get(_state_key()) if self._positions else None
            if position and position.stream and position.final_state is not None:
                torch.set_rng_state(position.final_state)

    def _handle(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        given = torch_calls.bound(op, args, kwargs)
        is_traced = dispatch_mode_count() and any(isinstance(x, _TRACING) for x in dispatch_modes())
        if is_traced or given.get("generator") is not None:
            return NotImplemented
        if layer := _LAYERS.get(op.overloadpacket):
            has_dropout = given.get("dropout_p") or (given.get("dropout") and given["train"])
            if not (has_dropout and _fuses_dropout(args[0])):
                return NotImplemented
            if "query" in given and (whole := self._whole_attention(op, given)) is not None:
                return whole
            return Layers().__torch_function__(layer, (), args, kwargs)
        with interception.suspended():
            like = _like_result(given)
            sampler = draws.find(op, given, like)
            if like.is_meta or not (sampler or torch_calls.seedable(op)):
                return NotImplemented
            self._follow_checkpoints()
            position = self._position()
            uniform = functools.partial(_uniform, position.seed, position.stream, like.device)
            if sampler:
                result = _sampled(op, args, kwargs, lambda like: sampler(uniform, like, given))
            else:
                generator = torch_calls.generator_from(uniform((2,)))
                result = cast(Any, torch_calls.seedable(op))(*args, **{**kwargs, "generator": generator})
            self._advance(position)
            return result

    def _whole_attention(self, op: OpOverload, given: Kwargs) -> Tensor | None:
        """Torch's own result, where a program would leave the draws to torch too. Otherwise None."""
        with interception.suspended():
            self._follow_checkpoints()
            position = self._position()
            scores = math.prod(given["query"].shape[:-1]) * given["key"].shape[-2]
            if position.stream in self._undrawn:
                given = {**given, "dropout_p": 0.0}
            elif self._seed is not None or scores < FEWEST_DRAWN_BY_LIBRARY:
                return None
            result = op(**given)
            self._advance(position)
            return result

    def _position(self) -> _Position:
        if (key := _state_key()) not in self._positions:
            self._positions[key] = self._position_for_new_state()
        return self._positions[key]

    def _advance(self, position: _Position) -> None:
        """Leaves torch's generator in a new state, in which the next operator finds the next stream."""
        _SCRATCH.random_()
        seed, stream, final_state = position
        self._streams = max(self._streams, stream + 1)
        self._positions[_state_key()] = _Position(seed, stream + 1, final_state)

    def _position_for_new_state(self) -> _Position:
        """For the first draw, and for one after the code has seeded the generator or another thread drew."""
        if self._seed is not None:  # setting the state back would have that thread repeat its numbers
            return _Position(self._seed, self._streams, None if self._positions else torch.get_rng_state())
        generator = torch.default_generator.clone_state()
        seed = torch.empty(2, dtype=torch.int32, device="cpu").random_(generator=generator)
        return _Position(seed.tolist(), 0, generator.get_state())

    def _follow_checkpoints(self) -> None:
        """Has the running checkpoints recompute with these draws, even if that comes after the block."""
        for hooks in set(all_saved_tensor_hooks()) - self._checkpoints:
            self._checkpoints.add(hooks)
            if call := CheckpointCall.behind(hooks):
                call.wrap_recomputation(self._recompute)

    def _recompute(self, function: Callable[..., None], *args: Any) -> None:
        with interception.intercepting(self._handle):
            function(*args)


@functools.cache
def _register_operators(foreign_count: int) -> None:
    """The argument makes it run again when the tracer has met another random operator from outside ATen."""
    packets = [getattr(aten, name) for name in (*draws.SAMPLED, *SEEDED)]
    overloads = [getattr(packet, name) for packet in (*packets, *_LAYERS) for name in packet.overloads()]
    for op in (*overloads, *draws.FOREIGN):
        if op.overloadpacket in _LAYERS or (torch_calls.is_random(op) and not is_composite(op)):
            interception.register(op)


def _state_key() -> bytes:
    """The start of the CPU generator's state: its seed, its place among its words, and the first of those."""
    state = torch.default_generator.get_state()
    return ctypes.string_at(state.data_ptr(), 64)


def _fuses_dropout(operand: Tensor) -> bool:
    """On the CPU, attention and recurrent layers call the ordinary dropout, in the shapes that we do."""
    return not operand.is_cpu


def _like_result(given: Kwargs) -> Tensor:
    """A tensor on the device of a random operator's result, which is complex if that is."""
    if "self" in given and given.keys().isdisjoint(("dtype", "device")):
        return given["self"]
    first = next((x for x in given.values() if isinstance(x, Tensor)), None)
    dtype, device = (given.get(name) or getattr(first, name, None) for name in ("dtype", "device"))
    return torch.empty(0, dtype=dtype, device=device or "cpu")


def _sampled(op: OpOverload, args: Args, kwargs: Kwargs, sample: Callable[[Tensor], Any]) -> Any:
    """What `op` returns, with the numbers of its sampler. Dropout's two operators skip torch's own draws."""
    if op is aten.native_dropout.default:  # whose derivative would save the mask that torch drew
        return tuple(sample(args[0]))
    if op is aten.bernoulli_.float and all(0 <= p <= 1 for p in args[1:]) and not args[0].requires_grad:
        return args[0].copy_(sample(args[0]))
    returned = op(*args, **kwargs)  # which checks the arguments, and gives the result its layout and history
    (result,) = trees.tensors_in(returned)
    with torch.no_grad():
        result.data.copy_(sample(result))
    return returned


def _uniform(seed: Sequence[int], stream: int, device: torch.device, shape: Sequence[int]) -> Tensor:
    """The values of `randomness.uniform`."""
    if device.type == "cpu":
        return torch.from_numpy(_hashed(seed, stream, math.prod(shape)).reshape(shape))
    result = torch.empty(shape, dtype=torch.float32, device=device)
    for number, part in enumerate(result.view(-1).split(_DEVICE_CHUNK)):
        start = number * _DEVICE_CHUNK
        bits = torch.arange(start, start + len(part), dtype=torch.int32, device=device)
        for key in _keys(seed, stream):  # as Python's numbers, since to copy one to the device is to wait
            bits ^= _signed(key)
            for shift, factor in zip((16, 15, 16), (*MIX_FACTORS, None)):
                bits ^= (bits >> shift).bitwise_and_((1 << 32 - shift) - 1)
                bits = bits if factor is None else bits.mul_(_signed(factor))
        part.copy_(bits.bitwise_and_(0xFFFFFF)).mul_(2**-24)
    return result


def _signed(bits: int) -> int:
    return ctypes.c_int32(bits).value


def _keys(seed: Sequence[int], stream: int) -> tuple[int, int]:
    first = _mix(seed[0] ^ _mix(stream + 1))
    return first, _mix(seed[1] ^ first)


def _folded(bits: int) -> int:
    """The first and the last step of the hash `mix`. It is linear over xor, and is its own inverse."""
    return bits ^ (bits >> 16)


def _mix(bits: int) -> int:
    bits = _folded(bits & 0xFFFFFFFF) * MIX_FACTORS[0] & 0xFFFFFFFF
    return _folded((bits ^ (bits >> 15)) * MIX_FACTORS[1] & 0xFFFFFFFF)


_COUNTERS = np.arange(_CHUNK, dtype=np.uint32)
# As arrays, which NumPy would otherwise make of them at each use.
_FACTOR_1, _FACTOR_2, _15, _16, _LOW_24 = (np.array(x, np.uint32) for x in (*MIX_FACTORS, 15, 16, 0xFFFFFF))


def _hashed(seed: Sequence[int], stream: int, count: int) -> np.ndarray:
    """Those values in NumPy, in place. The folds at the start of each `mix` are done on the keys alone."""
    first, second = _keys(seed, stream)
    result = np.empty(count, np.float32)
    scratch = np.empty((2, min(count, _CHUNK)), np.uint32)
    for start in range(0, count, _CHUNK):
        part = result[start : start + _CHUNK]
        bits, shifted = scratch[:, : len(part)]
        source = _COUNTERS[: len(part)]
        for key in (start ^ first, second):
            np.bitwise_xor(source, _folded(key), out=bits)
            bits *= _FACTOR_1
            bits ^= np.right_shift(bits, _15, out=shifted)
            bits *= _FACTOR_2
            source = bits
        bits ^= np.right_shift(bits, _16, out=shifted)
        bits &= _LOW_24
        np.multiply(bits.view(np.int32), 2**-24, out=part, dtype=np.float32)
    return result
