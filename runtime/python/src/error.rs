//! The library's errors as the package's exceptions.

use coreloom::ErrorKind;
use pyo3::prelude::*;

mod exceptions {
    use pyo3::import_exception;

    import_exception!(coreloom._errors, ConfigError);
    import_exception!(coreloom._errors, Error);
    import_exception!(coreloom._errors, ForkedError);
    import_exception!(coreloom._errors, InvalidInputError);
    import_exception!(coreloom._errors, LateError);
    import_exception!(coreloom._errors, NotLoadedError);
    import_exception!(coreloom._errors, OutOfMemoryError);
    import_exception!(coreloom._errors, QueueFullError);
}

pub fn raise(error: impl Into<coreloom::Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    // A diagnostic with a source line comes with its own heading.
    let message = message.strip_prefix("error: ").unwrap_or(&message);
    let class: fn(String) -> PyErr = match error.kind() {
        ErrorKind::Config => exceptions::ConfigError::new_err,
        ErrorKind::InvalidInput => exceptions::InvalidInputError::new_err,
        ErrorKind::NotLoaded => exceptions::NotLoadedError::new_err,
        ErrorKind::QueueFull => exceptions::QueueFullError::new_err,
        ErrorKind::Late => exceptions::LateError::new_err,
        ErrorKind::OutOfMemory => exceptions::OutOfMemoryError::new_err,
        ErrorKind::Forked => exceptions::ForkedError::new_err,
        _ => exceptions::Error::new_err,
    };
    class(message.to_owned())
}

pub fn invalid_input(message: String) -> PyErr {
    exceptions::InvalidInputError::new_err(message)
}

/// Calls the library with the GIL released.
pub fn released<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> coreloom::Result<T> + Send,
) -> PyResult<T> {
    py.detach(call).map_err(raise)
}
