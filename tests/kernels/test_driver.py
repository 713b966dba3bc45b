"""The launcher against a mock driver that is called through the C ABI, with the prototypes of cuda.h."""

import ctypes
import math
import struct
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p

import pytest

from distfuse.kernels import driver
from distfuse.kernels.binary import Binary

# Handles above 32 bits, so that passing one as a C int shows.
CONTEXT, MODULE, FUNCTION, STREAM = (0x7F00_0000_0000 + 0x1000 * n for n in range(1, 5))
INVALID_CONTEXT, INVALID_HANDLE = 201, 400
MESSAGE = b"too many resources"


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class Configuration(ctypes.Structure):
    _fields_ = (("geometry", c_uint * 7), ("stream", c_void_p), ("attributes", POINTER(Attribute)), ("count", c_uint))


class MockDriver:
    def __init__(self):
        self.formats = ""
        self.launches, self.attributes, self.loads = [], {}, []
        self.status, self.capture_mode = 0, 0
        self.before_reading = lambda: None
        self.local = threading.local()
        self.library = types.SimpleNamespace(callbacks=[])
        handle = POINTER(c_void_p)
        self.export("cuDeviceGet", lambda out, index: out.__setitem__(0, index), POINTER(c_int), c_int)
        self.export("cuDeviceGetAttribute", self.device_attribute, POINTER(c_int), c_int, c_int)
        self.export("cuDevicePrimaryCtxRetain", lambda out, device: out.__setitem__(0, CONTEXT + device), handle, c_int)
        self.export("cuCtxGetCurrent", lambda out: out.__setitem__(0, self.contexts[-1]), handle)
        self.export("cuCtxSetCurrent", lambda context: self.contexts.__setitem__(-1, context), c_void_p)
        self.export("cuCtxPushCurrent_v2", lambda context: self.contexts.append(context), c_void_p)
        self.export("cuCtxPopCurrent_v2", lambda out: out.__setitem__(0, self.contexts.pop()), handle)
        self.export("cuThreadExchangeStreamCaptureMode", self.exchange_mode, POINTER(c_int))
        self.export("cuModuleLoadData", self.load_module, handle, c_void_p)
        self.export("cuModuleGetFunction", self.get_function, handle, c_void_p, c_char_p)
        self.export("cuFuncSetCacheConfig", lambda function, config: 0, c_void_p, c_int)
        self.export("cuFuncSetAttribute", lambda _, key, x: self.attributes.update({key: x}), c_void_p, c_int, c_int)
        self.export("cuGetErrorString", lambda _, out: out.__setitem__(0, MESSAGE), c_int, POINTER(c_char_p))
        number = POINTER(ctypes.c_uint64)
        self.export("cuStreamGetCaptureInfo_v2", self.capture_info, c_void_p, POINTER(c_int), number, *[c_void_p] * 3)
        self.export("cuLaunchKernelEx", self.launch, POINTER(Configuration), c_void_p, handle, c_void_p)

    def export(self, name, function, *parameters):
        callback = ctypes.CFUNCTYPE(c_int, *parameters)(lambda *args: function(*args) or 0)
        self.library.callbacks.append(callback)
        # Like a library's function, this one knows nothing of its parameters.
        setattr(self.library, name, ctypes.CFUNCTYPE(c_int)(ctypes.cast(callback, c_void_p).value))

    @property
    def contexts(self):
        return vars(self.local).setdefault("contexts", [None])

    def device_attribute(self, out, attribute, device):
        out[0] = {97: 227 * 1024}[attribute]

    def exchange_mode(self, mode):
        mode[0], self.capture_mode = self.capture_mode, mode[0]

    def capture_info(self, stream, status, number, *optional):
        status[0], number[0] = 1, 2**40 + 7
        return 0 if stream == STREAM and not any(optional) else INVALID_HANDLE

    def load_module(self, out, image):
        self.loads.append((ctypes.string_at(image, 6), self.contexts[-1], self.capture_mode))
        out[0] = MODULE

    def get_function(self, out, module, name):
        out[0] = FUNCTION
        return 0 if (module, name) == (MODULE, b"kernel") else INVALID_HANDLE

    def launch(self, configuration, function, parameters, extra):
        if self.contexts[-1] is None:
            return INVALID_CONTEXT
        if function != FUNCTION or self.contexts[-1] != self.loads[-1][1] or extra:
            return INVALID_HANDLE
        self.before_reading()
        values = [
            struct.unpack(code, ctypes.string_at(parameters[n], struct.calcsize(code)))[0]
            for n, code in enumerate(self.formats + "QQ")
        ]
        given = configuration.contents
        self.launches.append((list(given.geometry), given.stream, values))
        self.launch_attributes = {x.id: x.value[0] for x in given.attributes[: given.count]}
        return self.status


@pytest.fixture
def cuda(monkeypatch):
    mock = MockDriver()
    monkeypatch.setattr(driver, "_library", lambda: mock.library)
    yield mock
    driver.load.cache_clear()


def load(*kinds, shared=0, device=0, starts_early=False):
    return driver.load(Binary("kernel", b"\x7fELF\x00\x01", shared, 8, kinds, 32, 0, starts_early), device)


def test_arguments_reach_the_driver_followed_by_null_scratch_pointers(cuda):
    cuda.formats = "Qiqfd?Qi"
    values = [0x7FFF_1234_5670, -3, -(2**40), 1.5, 0.1, True, 2**63 + 16, 32]
    load("*bf16", "i32", "i64:16", "fp32", "fp64", "i1", "*i1", "i32:16", shared=1024)(70000, STREAM, *values)
    assert cuda.launches == [([70000, 1, 1, 256, 1, 1, 1024], STREAM, [*values, 0, 0])]
    assert not cuda.attributes


@pytest.mark.parametrize(("waits", "stream", "attributes"), [(False, 0, {}), (True, 0, {6: 1}), (True, STREAM, {})])
def test_a_kernel_starts_early_only_if_it_waits_and_no_graph_can_be_recording(cuda, waits, stream, attributes):
    load(starts_early=waits)(1, stream)
    assert cuda.launch_attributes == attributes


def test_a_module_is_loaded_once_in_the_devices_context_even_under_capture(cuda):
    assert load(device=1) is load(device=1)
    assert cuda.loads == [(b"\x7fELF\x00\x01", CONTEXT + 1, 2)]
    assert cuda.contexts == [None] and cuda.capture_mode == 0


def test_large_shared_memory_is_asked_for_or_refused(cuda):
    load(shared=100_000)
    assert cuda.attributes == {8: 100_000}
    with pytest.raises(driver.DriverError, match="fewer stages"):
        load(shared=300_000)


def test_no_programs_launch_nothing(cuda):
    load()(0, 0)
    assert not cuda.launches


def test_a_launch_works_while_another_device_is_current_and_leaves_it_so(cuda):
    cuda.contexts[-1] = CONTEXT
    load(device=1)(1, 0)
    assert len(cuda.launches) == 1 and cuda.contexts == [CONTEXT]


def test_new_threads_launch_at_once_with_their_own_arguments(cuda):
    cuda.formats = "i"
    cuda.before_reading = threading.Barrier(2, timeout=30).wait
    launch = load("i32")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda value: launch(1, 0, value), (5, 6)))
    assert sorted(values[0] for *_, values in cuda.launches) == [5, 6]


def test_a_float_beyond_fp32_becomes_infinite(cuda):
    cuda.formats = "f"
    load("fp32")(1, 0, -1e300)
    assert cuda.launches[0][2][0] == -math.inf


@pytest.mark.parametrize(("programs", "args"), [(1, (2**31,)), (1, ()), (1, (1.5,)), (2**32 + 1, (0,)), (-1, (0,))])
def test_arguments_that_do_not_fit_are_refused(cuda, programs, args):
    with pytest.raises(ValueError, match="kernel takes"):
        load("i32")(programs, 0, *args)
    assert not cuda.launches


def test_a_failed_launch_raises_the_drivers_message(cuda):
    cuda.status = 701
    with pytest.raises(driver.DriverError, match=r"launching kernel .* 701: too many resources"):
        load()(1, 0)


def test_a_capture_has_a_64_bit_number(cuda):
    assert driver.capture_id(STREAM) == 2**40 + 7
