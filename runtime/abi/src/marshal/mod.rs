//! Turns Rust values into their C forms and back. Both sides of the ABI use it.

mod common;
mod datasheet;
mod device;
mod scheduler;

use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use crate::{Error, Result, raw};

/// A value with a C form.
pub(crate) trait ToRaw {
    type Raw: Copy + 'static;

    /// The result may point into `self` and into `keep`.
    fn to_raw(&self, keep: &mut Keep) -> Self::Raw;
}

/// A value that can be read from its C form `R`.
pub(crate) trait FromRaw<R>: Sized {
    /// # Safety
    /// The pointers in `raw` are valid as the ABI describes them.
    unsafe fn from_raw(raw: &R) -> Result<Self>;
}

/// Holds the arrays that C forms point into, for the length of a call.
#[derive(Default)]
pub(crate) struct Keep(Vec<Box<dyn Any>>);

impl Keep {
    pub fn array<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        let start = items.as_ptr();
        self.0.push(Box::new(items));
        start
    }

    pub fn one<T: ToRaw>(&mut self, item: &T) -> *const T::Raw {
        let raw = item.to_raw(self);
        self.array(vec![raw])
    }

    pub fn values<T: ToRaw>(&mut self, items: &[T]) -> *const T::Raw {
        let raws = items.iter().map(|item| item.to_raw(self)).collect();
        self.array(raws)
    }

    pub fn pointers<T: ToRaw>(&mut self, items: &[T]) -> *const *const T::Raw {
        let start = self.values(items);
        self.array((0..items.len()).map(|i| start.wrapping_add(i)).collect())
    }
}

/// Copies a struct that starts with its size. Fields that the writer did not know are zero.
///
/// # Safety
/// `item` is null or points to such a struct, and the fields of `R` past it may be zero.
pub(crate) unsafe fn read_sized<R: Copy>(item: *const R) -> Result<R> {
    if item.is_null() {
        return Err(Error::new("a struct is null"));
    }
    let mut copy = MaybeUninit::<R>::zeroed();
    // SAFETY: the first field is the number of bytes that can be read.
    unsafe {
        let size = item.cast::<usize>().read();
        if size <= size_of::<usize>() {
            return Err(Error::new("the `size` field of a struct is not set"));
        }
        let target = copy.as_mut_ptr().cast::<u8>();
        target.copy_from_nonoverlapping(item.cast(), size.min(size_of::<R>()));
        Ok(copy.assume_init())
    }
}

/// # Safety
/// As for [`read_sized`] and [`FromRaw::from_raw`].
pub(crate) unsafe fn read<R: Copy, T: FromRaw<R>>(item: *const R) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe { T::from_raw(&read_sized(item)?) }
}

/// Reads every item even after one fails, so that each buffer among them is released.
///
/// # Safety
/// `items` has `count` pointers, each fit for [`read`].
pub(crate) unsafe fn read_all<R: Copy, T: FromRaw<R>>(
    items: *const *const R,
    count: usize,
) -> Result<Vec<T>> {
    // SAFETY: the caller's promise.
    let all: Vec<_> = unsafe { slice(items, count).iter().map(|&item| read(item)).collect() };
    all.into_iter().collect()
}

/// # Safety
/// `start` is null, as C writes an empty array, or points to `len` items that last for `'a`.
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    if start.is_null() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, len) }
}

/// A sink that hands each item to `take`, and must not be used after that borrow ends.
pub(crate) fn sink<R, F: FnMut(*const R)>(take: &mut F) -> raw::Sink {
    unsafe extern "C" fn put<R, F: FnMut(*const R)>(context: *mut c_void, item: *const c_void) {
        // SAFETY: `context` is the closure below, and a sink is used by one thread.
        unsafe { (*context.cast::<F>())(item.cast()) }
    }
    raw::Sink {
        context: std::ptr::from_mut(take).cast(),
        put: put::<R, F>,
    }
}

/// # Safety
/// `sink` is live and takes the C form of `T`.
pub(crate) unsafe fn put<T: ToRaw>(sink: raw::Sink, item: &T) {
    let mut keep = Keep::default();
    let raw = item.to_raw(&mut keep);
    // SAFETY: the caller's promise.
    unsafe { (sink.put)(sink.context, std::ptr::from_ref(&raw).cast()) }
}

/// The one of `variants` whose number is `code`.
fn variant<T: Copy>(what: &str, code: u32, variants: &[T]) -> Result<T> {
    let found = variants.get(code as usize).copied();
    found.ok_or_else(|| Error::new(format!("{code} is not a valid {what}")))
}
