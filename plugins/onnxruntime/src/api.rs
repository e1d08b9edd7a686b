//! ONNX Runtime's C API: loading it, calling it, and releasing what it makes.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::transmute;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use coreloom_abi::{Error, ErrorKind, Level, Result, log};
use ort_sys::{OrtApi, OrtApiBase, OrtEnv, OrtErrorCode, OrtLoggingLevel, OrtStatus, OrtStatusPtr};

/// The first that takes external data from memory. It is also the library's minor version.
const API_VERSION: u32 = 18;

/// A loaded library and its environment. Neither is ever released.
#[derive(Clone, Copy)]
pub struct Runtime {
    pub api: &'static OrtApi,
    pub env: *mut OrtEnv,
}

// SAFETY: ONNX Runtime's environment may be used from any thread.
unsafe impl Send for Runtime {}
// SAFETY: as for `Send`.
unsafe impl Sync for Runtime {}

/// Calls a function of the API that returns a status. Must be inside `unsafe`.
macro_rules! call {
    ($runtime:expr, $function:ident($($argument:expr),*)) => {
        $runtime.check(($runtime.api.$function)($($argument),*))
    };
}

/// Likewise for one whose last argument receives a new object, which `$release` frees.
macro_rules! create {
    ($runtime:expr, $function:ident($($argument:expr),*), $release:ident) => {{
        let mut made = ::std::ptr::null_mut();
        $crate::api::call!($runtime, $function($($argument,)* &mut made))
            .map(|()| $crate::api::Owned::new(made, $runtime.api.$release))
    }};
}

pub(crate) use {call, create};

impl Runtime {
    /// The library at `path`, loaded on first use.
    pub fn get(path: &Path) -> Result<Self> {
        static LOADED: Mutex<Vec<(PathBuf, Runtime)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, runtime)) = loaded.iter().find(|(known, _)| known == path) {
            return Ok(*runtime);
        }
        let runtime = Self::load(path)?;
        loaded.push((path.into(), runtime));
        Ok(runtime)
    }

    fn load(path: &Path) -> Result<Self> {
        let unusable = |error: libloading::Error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            Error::new(format!(
                "cannot load ONNX Runtime: {}; set `library` to its file, which PyPI's package \
                 has as onnxruntime/capi/libonnxruntime.so.VERSION",
                cause.unwrap_or_else(|| error.to_string())
            ))
        };
        // SAFETY: the user names this library as ONNX Runtime, so its entry has this signature and
        // its tables these layouts. It is never unloaded.
        unsafe {
            let library =
                std::mem::ManuallyDrop::new(libloading::Library::new(path).map_err(unusable)?);
            type Entry = unsafe extern "system" fn() -> &'static OrtApiBase;
            let base = library.get::<Entry>("OrtGetApiBase").map_err(unusable)?();
            let Some(api) = (base.GetApi)(API_VERSION).as_ref() else {
                let (file, version) = (path.display(), text((base.GetVersionString)()));
                return Err(Error::new(format!(
                    "{file} is ONNX Runtime {version}, and 1.{API_VERSION} or later is needed"
                )));
            };
            let (mut env, none) = (ptr::null_mut(), ptr::null_mut());
            let (level, name) = (OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, c"coreloom");
            let runtime = Self { api, env };
            call!(
                runtime,
                CreateEnvWithCustomLogger(forward, none, level, name.as_ptr(), &mut env)
            )?;
            call!(runtime, DisableTelemetryEvents(env))?;
            Ok(Self { api, env })
        }
    }

    /// # Safety
    /// `status` has just been returned by this library.
    pub unsafe fn check(&self, status: OrtStatusPtr) -> Result<()> {
        if status.0.is_null() {
            return Ok(());
        }
        let status = Owned::new(status.0, self.api.ReleaseStatus);
        // The code is read as a number, since a newer library has codes that the enum lacks.
        type Getter<Code> = unsafe extern "system" fn(*const OrtStatus) -> Code;
        // SAFETY: the status is alive, and the enum is passed as an `i32`.
        let (code, message) = unsafe {
            let message = text((self.api.GetErrorMessage)(status.get()));
            let code = transmute::<Getter<OrtErrorCode>, Getter<i32>>(self.api.GetErrorCode);
            (code(status.get()), message)
        };
        let kind = match code == OrtErrorCode::ORT_INVALID_ARGUMENT as i32 {
            true => ErrorKind::InvalidInput,
            false => ErrorKind::Failed,
        };
        Err(Error::of_kind(kind, message.trim_end()))
    }
}

unsafe extern "system" fn forward(
    _: *mut c_void,
    severity: OrtLoggingLevel,
    _category: *const c_char,
    _id: *const c_char,
    _location: *const c_char,
    message: *const c_char,
) {
    // Whatever it logs as an error it also returns as one.
    let level = match severity {
        OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING => Level::Warn,
        _ => Level::Debug,
    };
    // SAFETY: the message is valid during the call.
    let message = unsafe { text(message) };
    log(level, &format!("ONNX Runtime: {message}"));
}

/// # Safety
/// `pointer` points to a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

/// An object of ONNX Runtime's, released when this is dropped.
pub struct Owned<T> {
    pointer: *mut T,
    release: unsafe extern "system" fn(*mut T),
}

// SAFETY: none of its objects belongs to a thread. Those that are shared here are sessions and
// run options, which it documents as safe to share, and values, which are only read.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    pub fn new(pointer: *mut T, release: unsafe extern "system" fn(*mut T)) -> Self {
        Self { pointer, release }
    }

    pub fn get(&self) -> *mut T {
        self.pointer
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object was made by the library whose function this is, and is released once.
        unsafe { (self.release)(self.pointer) }
    }
}

/// A list of C strings.
pub struct Names(Vec<CString>);

impl Names {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<Self> {
        let convert = |name: &String| {
            CString::new(&**name).map_err(|_| Error::new(format!("{name:?} holds a NUL")))
        };
        Ok(Self(names.into_iter().map(convert).collect::<Result<_>>()?))
    }

    /// Valid for as long as `self` is.
    pub fn pointers(&self) -> Vec<*const c_char> {
        self.0.iter().map(|name| name.as_ptr()).collect()
    }
}
