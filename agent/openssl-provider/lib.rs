//! An OpenSSL 3 provider whose generator keeps no state, and asks the kernel for every byte.
//!
//! OpenSSL's own generators notice a new process id, but a forked guest keeps its process ids. This one takes the
//! default generator's name and is preferred by an optional property, so a program that cannot load it still works.
//! The interface is that of provider-base(7) and provider-rand(7).
#![no_std]
#![warn(clippy::cast_possible_truncation, clippy::undocumented_unsafe_blocks)]

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::ptr::{NonNull, null, null_mut};

// The program that loads the provider has these in its C library.
unsafe extern "C" {
    safe fn abort() -> !;
    safe fn malloc(size: usize) -> *mut u8;
    fn free(pointer: *mut u8);
    fn getentropy(buffer: *mut u8, length: usize) -> c_int;
}

/// The most that `getentropy` gives at once.
const MAX_REQUEST: u32 = 256;
const STRENGTH_BITS: u32 = 256;
const STATE_READY: u32 = 1;
const OPERATION_RAND: c_int = 5;
const SUCCESS: c_int = 1;

/// `OSSL_DISPATCH`: a function with its number from `core_dispatch.h`.
#[repr(C)]
pub struct Dispatch(c_int, *const c_void);

/// `OSSL_ALGORITHM`.
#[repr(C)]
struct Algorithm {
    names: *const c_char,
    properties: *const c_char,
    functions: *const Dispatch,
    description: *const c_char,
}

/// `OSSL_PARAM`.
#[repr(C)]
struct Parameter {
    key: *const c_char,
    data_type: c_uint,
    data: *mut u8,
    data_size: usize,
    return_size: usize,
}

const PROVIDER: &[Dispatch] = &[
    // Get parameters, of which it has none.
    Dispatch(1026, succeed as _),
    Dispatch(1027, query_operation as _),
    Dispatch(0, null()),
];

const GENERATOR: &[Dispatch] = &[
    Dispatch(1, new_context as _),
    // Free, instantiate and uninstantiate.
    Dispatch(2, succeed as _),
    Dispatch(3, succeed as _),
    Dispatch(4, succeed as _),
    Dispatch(5, generate as _),
    // Enable locking.
    Dispatch(8, succeed as _),
    Dispatch(15, get_parameters as _),
    Dispatch(18, get_seed as _),
    Dispatch(19, clear_seed as _),
    Dispatch(0, null()),
];

const ALGORITHMS: &[Algorithm] = &[
    Algorithm {
        names: c"CTR-DRBG".as_ptr(),
        properties: c"provider=forkling".as_ptr(),
        functions: GENERATOR.as_ptr(),
        description: c"the kernel's generator".as_ptr(),
    },
    Algorithm { names: null(), properties: null(), functions: null(), description: null() },
];

/// The entry point, which OpenSSL calls when it loads the provider.
#[unsafe(no_mangle)]
pub extern "C" fn OSSL_provider_init(
    _core: *const c_void,
    _core_functions: *const Dispatch,
    functions: &mut *const Dispatch,
    context: &mut *mut c_void,
) -> c_int {
    *functions = PROVIDER.as_ptr();
    *context = new_context();
    SUCCESS
}

extern "C" fn query_operation(_: *mut c_void, operation: c_int, no_cache: &mut c_int) -> *const Algorithm {
    *no_cache = 0;
    if operation == OPERATION_RAND { ALGORITHMS.as_ptr() } else { null() }
}

/// There is no state, but null would mean failure.
extern "C" fn new_context() -> *mut c_void {
    NonNull::dangling().as_ptr()
}

/// In the C calling convention of x86-64, a function may ignore its arguments and a caller its result.
extern "C" fn succeed() -> c_int {
    SUCCESS
}

unsafe extern "C" fn generate(_: *mut c_void, buffer: *mut u8, length: usize) -> c_int {
    // SAFETY: the caller's buffer has `length` bytes.
    c_int::from(unsafe { getentropy(buffer, length) } == 0)
}

unsafe extern "C" fn get_parameters(_: *mut c_void, mut list: *mut Parameter) -> c_int {
    // SAFETY: a list is null, or ends with a null key.
    while let Some(parameter) = unsafe { list.as_mut() }.filter(|parameter| !parameter.key.is_null()) {
        list = list.wrapping_add(1);
        // SAFETY: keys are C strings.
        let value = match unsafe { CStr::from_ptr(parameter.key) }.to_bytes() {
            b"max_request" => MAX_REQUEST,
            b"strength" => STRENGTH_BITS,
            b"state" => STATE_READY,
            _ => continue,
        };
        if parameter.data.is_null() || ![4, 8].contains(&parameter.data_size) {
            return 0;
        }
        // SAFETY: `data` has `data_size` bytes, and so does the source. Numbers are little-endian.
        unsafe { parameter.data.copy_from(u64::from(value).to_le_bytes().as_ptr(), parameter.data_size) };
        parameter.return_size = parameter.data_size;
    }
    SUCCESS
}

/// Seeds a generator that a program has chained to this one. Returns the seed's length, or 0.
extern "C" fn get_seed(_: *mut c_void, seed: &mut *mut u8, bits: c_int, least: usize, most: usize) -> usize {
    let length = usize::try_from(bits).unwrap_or(0).div_ceil(8).max(least).min(most);
    *seed = malloc(length);
    // SAFETY: the buffer has `length` bytes.
    if !seed.is_null() && unsafe { getentropy(*seed, length) } == 0 {
        return length;
    }
    // SAFETY: it is null or from `malloc`, and is not used again.
    unsafe { free(core::mem::replace(seed, null_mut())) };
    0
}

unsafe extern "C" fn clear_seed(_: *mut c_void, seed: *mut u8, length: usize) {
    for offset in 0..length {
        // SAFETY: `get_seed` gave out `length` bytes.
        unsafe { seed.add(offset).write_volatile(0) };
    }
    // SAFETY: it is from `malloc`, and is not used again.
    unsafe { free(seed) };
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    abort()
}
