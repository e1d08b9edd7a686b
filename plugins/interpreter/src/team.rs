//! The threads that rten runs on. Models with the same CPUs and priority share them.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use coreloom_abi::{CpuSet, Priority, Setting};
use rten::ThreadPool;

type Key = (CpuSet, usize, Priority);

static TEAMS: Mutex<Vec<(Key, Weak<ThreadPool>)>> = Mutex::new(Vec::new());

/// The team for `setting`. A new one inherits its CPUs and its scheduling class from this thread.
///
/// The thread that enters a team sleeps meanwhile, so the team has all of the setting's threads.
pub fn of(setting: &Setting) -> Arc<ThreadPool> {
    let threads = setting.threads.max(1);
    let key = (setting.cpus.clone(), threads, setting.priority);
    let mut teams = TEAMS.lock().unwrap_or_else(PoisonError::into_inner);
    teams.retain(|(_, team)| team.strong_count() > 0);
    let mut alike = teams.iter().filter(|(other, _)| *other == key);
    if let Some(team) = alike.find_map(|(_, team)| team.upgrade()) {
        return team;
    }
    let team = Arc::new(ThreadPool::with_num_threads(threads));
    teams.push((key, Arc::downgrade(&team)));
    team
}
