//! The plugin's side of the ABI: C tables made from the safe traits. Reached through the macros.

mod device;
mod scheduler;

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::OnceLock;

pub use device::{engine, steps};
pub use scheduler::{placer, splitter};

use crate::marshal::put;
use crate::{Error, Level, Plugin, Result, options, raw};

/// Makes a type the plugin of this crate, in the roles `placer`, `splitter`, `steps` or `engine`:
/// `export!(Coolest: placer);`
///
/// It defines `pub fn entry`, for linking in, and exports it as `coreloom_plugin_<crate name>`.
#[macro_export]
macro_rules! export {
    ($plugin:ty: $($role:ident),+) => {
        /// The plugin's entry point.
        ///
        /// # Safety
        /// `host` is valid for the life of the process.
        #[unsafe(export_name = concat!("coreloom_plugin_", env!("CARGO_CRATE_NAME")))]
        pub unsafe extern "C" fn entry(host: *const $crate::raw::Host) -> *const $crate::raw::Plugin {
            let entry = $crate::entry!($plugin: $($role),+);
            // SAFETY: the caller's promise.
            unsafe { entry(host) }
        }
    };
}

/// The entry point of a plugin that is only linked in, as a value: `entry!(Coolest: placer)`.
#[macro_export]
macro_rules! entry {
    ($plugin:ty: $($role:ident),+) => {{
        struct Roles;
        impl $crate::export::Roles for Roles {
            fn table(name: &[u8]) -> Option<*const ::std::ffi::c_void> {
                None$(.or($crate::export::$role::<$plugin>(name)))+
            }
        }
        $crate::export::entry::<$plugin, Roles> as $crate::raw::Entry
    }};
}

/// The roles that a plugin was exported in.
pub trait Roles {
    fn table(name: &[u8]) -> Option<*const c_void>;
}

static HOST_LOG: OnceLock<unsafe extern "C" fn(u32, raw::Text)> = OnceLock::new();

pub(crate) fn log(level: Level, message: &str) {
    if let Some(log) = HOST_LOG.get() {
        // SAFETY: the host's entries are valid for ever and on any thread.
        unsafe { log(level as u32, raw::Text::new(message)) }
    }
}

/// # Safety
/// `host` is valid for the life of the process.
pub unsafe extern "C" fn entry<P: Plugin, R: Roles>(host: *const raw::Host) -> *const raw::Plugin {
    // SAFETY: the version comes first in every host, and the rest is read only if it is ours.
    unsafe {
        if (*host).major == raw::ABI_MAJOR {
            HOST_LOG.get_or_init(|| (*host).log);
        }
    }
    const {
        &raw::Plugin {
            size: size_of::<raw::Plugin>(),
            major: raw::ABI_MAJOR,
            minor: raw::ABI_MINOR,
            name: raw::Text::new(P::NAME),
            summary: raw::Text::new(P::SUMMARY),
            options: raw::Text::new(P::OPTIONS),
            open: Some(open::<P>),
            close: Some(free::<P>),
            extension: Some(extension::<R>),
        }
    }
}

unsafe extern "C" fn extension<R: Roles>(name: raw::Text) -> *const c_void {
    // SAFETY: the name is valid during the call.
    R::table(unsafe { name.bytes() }).unwrap_or(std::ptr::null())
}

unsafe extern "C" fn open<P: Plugin>(
    options: raw::Text,
    folder: raw::Text,
    instance: *mut *mut c_void,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        guard(errors, || {
            let mut plugin: P = options::parse(&options.read())?;
            plugin.open(Path::new(&folder.read()))?;
            *instance = into_handle(plugin);
            Ok(())
        })
    }
}

fn into_handle<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

/// Undoes [`into_handle`].
unsafe extern "C" fn free<T>(handle: *mut c_void) {
    // SAFETY: the host frees each handle once, through the entry for its type.
    log_panic(|| drop(unsafe { Box::from_raw(handle.cast::<T>()) }));
}

fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(format!("panicked: {}", text.unwrap_or("?"))))
    })
}

/// For entries that have no way to report an error.
fn log_panic<T: Default>(body: impl FnOnce() -> T) -> T {
    catch(|| Ok(body())).unwrap_or_else(|error| {
        log(Level::Error, &error.message);
        T::default()
    })
}

/// Runs the body of an entry, and reports its error or panic.
///
/// # Safety
/// `errors` is the entry's sink for errors.
unsafe fn guard(errors: raw::Sink, body: impl FnOnce() -> Result<()>) -> bool {
    // SAFETY: the caller's promise.
    catch(body).map_err(|e| unsafe { put(errors, &e) }).is_ok()
}

/// `table`, if it is the one asked for.
fn offer<T>(asked: &[u8], name: &str, table: &'static T) -> Option<*const c_void> {
    (asked == name.as_bytes()).then_some(std::ptr::from_ref(table).cast())
}
