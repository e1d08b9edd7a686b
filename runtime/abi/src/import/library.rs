//! A plugin, its instances, and the questions that both kinds of device answer.

use std::ffi::c_void;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::{call, collect, one_each, required};
use crate::marshal::{Keep, read_sized};
use crate::{Adapter, Datasheet, Entry, Error, Level, OnnxModel, Refusal, Result, Setting, raw};

static LOG: OnceLock<fn(Level, &str)> = OnceLock::new();

static HOST: raw::Host = raw::Host {
    size: size_of::<raw::Host>(),
    major: raw::ABI_MAJOR,
    minor: raw::ABI_MINOR,
    log: host_log,
    extension: no_extension,
};

unsafe extern "C" fn host_log(level: u32, message: raw::Text) {
    let level = match level {
        raw::LOG_ERROR => Level::Error,
        raw::LOG_WARN => Level::Warn,
        raw::LOG_INFO => Level::Info,
        _ => Level::Debug,
    };
    if let Some(log) = LOG.get() {
        // SAFETY: the message is valid during the call.
        log(level, &unsafe { message.read() });
    }
}

unsafe extern "C" fn no_extension(_: raw::Text) -> *const c_void {
    std::ptr::null()
}

/// A plugin, linked in or loaded. Cloning is cheap.
#[derive(Clone)]
pub struct Library(pub(super) Arc<Tables>);

pub(super) struct Tables {
    name: String,
    summary: String,
    options: String,
    plugin: raw::Plugin,
    /// Where that lies, which is the same however often the plugin is loaded.
    pub address: usize,
    pub placer: Option<raw::Placer>,
    pub splitter: Option<raw::Splitter>,
    pub device: Option<raw::Device>,
    pub steps: Option<raw::Steps>,
    pub engine: Option<raw::Engine>,
}

// SAFETY: the tables are constant, and the ABI lets any thread call their entries.
unsafe impl Send for Tables {}
// SAFETY: as for `Send`.
unsafe impl Sync for Tables {}

impl Library {
    /// Sets where plugins' log lines go, once for the process.
    pub fn set_log(log: fn(Level, &str)) {
        LOG.get_or_init(|| log);
    }

    pub fn linked(entry: Entry) -> Self {
        // SAFETY: an `Entry` is this crate's own entry point, and is part of this program.
        unsafe { Self::new(entry.raw()) }.expect("it has this build's ABI version")
    }

    /// Calls a plugin's entry point and checks its version.
    ///
    /// # Safety
    /// `entry` follows the ABI, and its code is never unloaded.
    pub unsafe fn new(entry: raw::Entry) -> Result<Self> {
        // SAFETY: the caller's promise.
        let plugin = unsafe { entry(&HOST) };
        if plugin.is_null() {
            return Err(Error::new("its entry point returned null"));
        }
        // SAFETY: the size and the version come first in every version.
        let (major, minor) = unsafe { ((*plugin).major, (*plugin).minor) };
        if major != HOST.major || minor > HOST.minor {
            return Err(Error::new(format!(
                "it was built for plugin ABI {major}.{minor}, and this host has {}.{}",
                HOST.major, HOST.minor
            )));
        }
        // SAFETY: the caller's promise, and each name goes with its table's type.
        unsafe {
            let (address, plugin) = (plugin.addr(), read_sized(plugin)?);
            Ok(Self(Arc::new(Tables {
                name: plugin.name.read(),
                summary: plugin.summary.read(),
                options: plugin.options.read(),
                plugin,
                address,
                placer: table(&plugin, "placer")?,
                splitter: table(&plugin, "splitter")?,
                device: table(&plugin, "device")?,
                steps: table(&plugin, "steps")?,
                engine: table(&plugin, "engine")?,
            })))
        }
    }

    /// The RON type that names it in a config.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn summary(&self) -> &str {
        &self.0.summary
    }

    /// Its options, one a line.
    pub fn options(&self) -> &str {
        &self.0.options
    }

    pub fn is_placer(&self) -> bool {
        self.0.placer.is_some()
    }

    pub fn is_splitter(&self) -> bool {
        self.0.splitter.is_some()
    }

    pub fn is_step_device(&self) -> bool {
        self.0.device.is_some() && self.0.steps.is_some()
    }

    pub fn is_engine(&self) -> bool {
        self.0.device.is_some() && self.0.engine.is_some()
    }

    /// Reads options such as `(cores: 4)` or `()`. An error's span lies within them.
    pub fn open(&self, options: &str, folder: &Path) -> Result<Instance> {
        let mut handle = std::ptr::null_mut();
        let opened = match self.0.plugin.open {
            Some(open) => {
                let (terminated, folder) = (format!("{options}\0"), folder.to_string_lossy());
                let text = raw::Text::new(&terminated[..options.len()]);
                // SAFETY: the arguments are as the ABI describes them.
                call(|errors| unsafe { open(text, raw::Text::new(&folder), &mut handle, errors) })
            }
            None => crate::options::parse(options).map_err(|_| Error::new("it takes no options")),
        };
        opened.map_err(|mut error| {
            error.span.take_if(|s| options.get(s.clone()).is_none());
            error
        })?;
        let library = self.clone();
        Ok(Instance(Arc::new(Opened { library, handle })))
    }
}

/// # Safety
/// `R` is the type of the table called `name`.
unsafe fn table<R: Copy>(plugin: &raw::Plugin, name: &str) -> Result<Option<R>> {
    let extension = required(plugin.extension, "extension")?;
    // SAFETY: the caller's promise.
    unsafe {
        let table = extension(raw::Text::new(name)).cast::<R>();
        (!table.is_null()).then(|| read_sized(table)).transpose()
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A plugin with its options read. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Instance(Arc<Opened>);

#[derive(Debug)]
struct Opened {
    library: Library,
    handle: *mut c_void,
}

// SAFETY: the ABI lets any thread use an instance, and several at once.
unsafe impl Send for Opened {}
// SAFETY: as for `Send`.
unsafe impl Sync for Opened {}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some(close) = self.library.0.plugin.close {
            // SAFETY: everything made from the instance holds a clone of it, so all of that is gone.
            unsafe { close(self.handle) }
        }
    }
}

impl Instance {
    pub fn library(&self) -> &Library {
        &self.0.library
    }

    pub(crate) fn handle(&self) -> *mut c_void {
        self.0.handle
    }

    pub(super) fn tables(&self) -> &Tables {
        &self.0.library.0
    }

    /// The nodes of `model` that this device cannot run.
    pub fn query(&self, model: OnnxModel) -> Result<Vec<Refusal>> {
        let query = required(self.tables().device.and_then(|t| t.query), "query")?;
        let mut keep = Keep::default();
        let model = model.into_raw(&mut keep);
        // SAFETY: the arguments are as the ABI describes them.
        unsafe { collect(|refusals, errors| query(self.handle(), &model, refusals, errors)) }
    }

    /// About how many bytes `model` would take on this device.
    pub fn estimate(&self, model: OnnxModel) -> Result<u64> {
        let estimate = required(self.tables().device.and_then(|t| t.estimate), "estimate")?;
        let (mut keep, mut bytes) = (Keep::default(), 0);
        let model = model.into_raw(&mut keep);
        // SAFETY: the arguments are as the ABI describes them.
        call(|errors| unsafe { estimate(self.handle(), &model, &mut bytes, errors) })?;
        Ok(bytes)
    }

    /// What this device costs to reach, unless it works in the host's memory.
    pub fn link(&self) -> Option<raw::Link> {
        let (ask, mut link) = (self.tables().device?.link?, raw::Link::default());
        // SAFETY: the arguments are as the ABI describes them.
        unsafe { ask(self.handle(), &mut link) }.then_some(link)
    }

    pub fn datasheet(&self) -> Datasheet {
        let ask = self.tables().device.and_then(|table| table.datasheet);
        // SAFETY: the arguments are as the ABI describes them.
        let answers = unsafe {
            collect(|datasheet, _| ask.inspect(|ask| ask(self.handle(), datasheet)).is_some())
        };
        answers.unwrap_or_default().pop().unwrap_or_default()
    }

    /// Has this device look for its hardware, which may take any time.
    pub fn probe(&self) -> Result<Adapter> {
        let Some(probe) = self.tables().device.and_then(|table| table.probe) else {
            return Ok(Adapter::default());
        };
        // SAFETY: the arguments are as the ABI describes them.
        let answers = unsafe { collect(|adapter, errors| probe(self.handle(), adapter, errors))? };
        Ok(one_each(answers, 1, "device")?.remove(0))
    }

    /// Compiles through either kind of device's entries.
    pub(super) fn compile(
        &self,
        compile: raw::Compile,
        release: Option<unsafe extern "C" fn(*mut c_void)>,
        model: OnnxModel,
        setting: &Setting,
    ) -> Result<Arc<Compiled>> {
        let (compile, release) = (required(compile, "compile")?, required(release, "release")?);
        let mut keep = Keep::default();
        let (model, setting) = (model.into_raw(&mut keep), keep.one(setting));
        // SAFETY: the arguments are as the ABI describes them.
        let answers =
            unsafe { collect(|out, errors| compile(self.handle(), &model, setting, out, errors))? };
        Ok(Arc::new(Compiled {
            raw: one_each(answers, 1, "model")?[0],
            release,
            instance: self.clone(),
        }))
    }
}

/// A compiled model of either kind, released when its last user is gone.
pub(super) struct Compiled {
    pub raw: raw::Compiled,
    release: unsafe extern "C" fn(*mut c_void),
    pub instance: Instance,
}

// SAFETY: the ABI lets any thread use a compiled model, and several at once.
unsafe impl Send for Compiled {}
// SAFETY: as for `Send`.
unsafe impl Sync for Compiled {}

impl Drop for Compiled {
    fn drop(&mut self) {
        // SAFETY: requests and runs hold this alive, so all have ended.
        unsafe { (self.release)(self.raw.handle) }
    }
}
