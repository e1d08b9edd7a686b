//! The threads from which engines are entered. They carry a mask and a scheduling class, which
//! the engine's own threads inherit, and are shared by all the models that have the same.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use coreloom_abi::{CpuSet, Priority};
use coreloom_pool::os;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};

use crate::threads::{self, CLOSING};
use crate::{Error, ErrorKind, Result};

/// So many idle threads stay. More end when they have had nothing to do for [`LINGER`].
const STANDING: usize = 2;
const LINGER: Duration = Duration::from_secs(5);

type Task = Box<dyn FnOnce() + Send>;

/// Its threads end when it is dropped.
pub struct Door(Sender<Task>);

/// What a door's threads share.
struct Post {
    tasks: Receiver<Task>,
    idle: AtomicUsize,
    _presence: Sender<()>,
}

pub struct Doors {
    open: HashMap<(CpuSet, Priority), Weak<Door>>,
    /// Nothing is sent. It disconnects when the last thread of the last door has ended.
    presence: (Sender<()>, Receiver<()>),
}

impl Doors {
    pub fn new() -> Self {
        Self {
            open: HashMap::new(),
            presence: bounded(0),
        }
    }

    pub fn open(&mut self, cpus: &CpuSet, class: Priority) -> Result<Arc<Door>> {
        self.open.retain(|_, door| door.strong_count() > 0);
        let key = (cpus.clone(), class);
        if let Some(door) = self.open.get(&key).and_then(Weak::upgrade) {
            return Ok(door);
        }
        let (sender, tasks) = unbounded();
        let post = Arc::new(Post {
            tasks,
            idle: AtomicUsize::new(0),
            _presence: self.presence.0.clone(),
        });
        threads::on_cpus(cpus, || {
            os::lower_this_thread(class).map_err(|error| {
                let message = format!("an engine's threads cannot be made to yield: {error}");
                Error::new(ErrorKind::Failed, message)
            })?;
            (0..STANDING).try_for_each(|_| post.hire())
        })?;
        let door = Arc::new(Door(sender));
        self.open.insert(key, Arc::downgrade(&door));
        Ok(door)
    }

    pub fn forget(&mut self) {
        self.open.clear();
    }

    pub fn wait_until_closed(self) {
        drop(self.presence.0);
        _ = self.presence.1.recv_timeout(CLOSING);
    }
}

impl Door {
    /// Starts `task` at once, however many others are still running or stuck.
    pub fn send(&self, task: impl FnOnce() + Send + 'static) {
        let sent = self.0.send(Box::new(task));
        sent.expect("a door has threads for as long as it lives");
    }

    pub fn call<T: Send + 'static>(&self, task: impl FnOnce() -> T + Send + 'static) -> T {
        let (answer, answered) = bounded(1);
        self.send(move || _ = answer.send(task()));
        answered.recv().expect("no panic crosses the plugin ABI")
    }
}

impl Post {
    /// Called only on threads that have the door's mask and class, for the new one to inherit.
    fn hire(self: &Arc<Self>) -> Result<()> {
        let post = self.clone();
        self.idle.fetch_add(1, Relaxed);
        let hired = threads::spawn("coreloom-engine", move || post.attend());
        hired.map(drop).inspect_err(|_| {
            self.idle.fetch_sub(1, Relaxed);
        })
    }

    fn attend(self: Arc<Self>) {
        while let Some(task) = self.next_task() {
            if self.idle.fetch_sub(1, Relaxed) == 1
                && let Err(error) = self.hire()
            {
                tracing::warn!("engines must wait for each other: {error}");
            }
            task();
            self.idle.fetch_add(1, Relaxed);
        }
    }

    fn next_task(&self) -> Option<Task> {
        if self.idle.load(Relaxed) > STANDING {
            let leave = |idle| (idle > STANDING).then(|| idle - 1);
            match self.tasks.recv_timeout(LINGER) {
                Err(RecvTimeoutError::Timeout) => {
                    self.idle.fetch_update(Relaxed, Relaxed, leave).err()?;
                }
                received => return received.ok(),
            }
        }
        self.tasks.recv().ok()
    }
}
