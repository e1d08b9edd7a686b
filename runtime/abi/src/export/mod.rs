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
/// It exports the symbol `coreloom_plugin_<crate name>`, and defines `pub const ENTRY`, an
/// [`Entry`] for linking in.
#[macro_export]
macro_rules! export {
    ($plugin:ty: $($role:ident),+) => {
        /// The plugin, for linking in.
        pub const ENTRY: $crate::Entry = $crate::entry!($plugin: $($role),+);

        const _: () = {
            #[unsafe(export_name = concat!("coreloom_plugin_", env!("CARGO_CRATE_NAME")))]
            unsafe extern "C" fn entry(host: *const $crate::raw::Host) -> *const $crate::raw::Plugin {
                // SAFETY: a host calls this as the ABI describes.
                unsafe { ENTRY.raw()(host) }
            }
        };
    };
}

/// The [`Entry`] of a plugin that is only linked in: `entry!(Coolest: placer)`.
#[macro_export]
macro_rules! entry {
    ($plugin:ty: $($role:ident),+) => {{
        struct Roles;
        // SAFETY: each role's function gives the tables of this plugin.
        unsafe impl $crate::export::Roles<$plugin> for Roles {
            fn table(name: &[u8]) -> Option<*const ::std::ffi::c_void> {
                None$(.or($crate::export::$role::<$plugin>(name)))+
            }
        }
        $crate::Entry::new::<$plugin, Roles>()
    }};
}

/// A plugin that is part of this program, from [`export!`] or [`entry!`].
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    name: &'static str,
    raw: raw::Entry,
}

impl Entry {
    #[doc(hidden)]
    pub const fn new<P: Plugin, R: Roles<P>>() -> Self {
        Self {
            name: P::NAME,
            raw: entry::<P, R>,
        }
    }

    /// The RON type that names it in a config.
    pub fn name(self) -> &'static str {
        self.name
    }

    #[doc(hidden)]
    pub fn raw(self) -> raw::Entry {
        self.raw
    }
}

/// The roles that the plugin `P` was exported in.
///
/// # Safety
/// `table` gives only what the ABI calls by that name, for instances that are a `P`.
pub unsafe trait Roles<P> {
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
unsafe extern "C" fn entry<P: Plugin, R: Roles<P>>(host: *const raw::Host) -> *const raw::Plugin {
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
            extension: Some(extension::<P, R>),
        }
    }
}

unsafe extern "C" fn extension<P, R: Roles<P>>(name: raw::Text) -> *const c_void {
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
