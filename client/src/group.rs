//! A task's place among those that make an ordered call together.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, launcher};

/// One rank must hold a call from each.
const MAX_TASKS: u32 = 50_000;
const MAX_NAME: usize = 255;

/// Which task this is, of how many.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub(crate) name: String,
    task: u32,
    tasks: u32,
    timeout: Duration,
}

impl Group {
    /// How long a task waits for the others, unless told otherwise.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

    /// Tasks are numbered from zero. There may be 50,000.
    pub fn new(task: u32, tasks: u32) -> Result<Self> {
        Self { name: String::new(), task, tasks, timeout: Self::DEFAULT_TIMEOUT }.checked()
    }

    /// The place that `PLAIT_TASK` and `PLAIT_TASKS` give this process, or else its launcher, such as
    /// `torchrun`, `mpirun` or `srun`. In a Slurm array of jobs of one task each, the tasks are the array's elements.
    pub fn from_env() -> Result<Self> {
        Self::from_env_except(None, None)
    }

    /// Asks the launcher only for what is not given.
    pub fn from_env_except(task: Option<u32>, tasks: Option<u32>) -> Result<Self> {
        let found = match (task, tasks) {
            (Some(_), Some(_)) => (None, None),
            _ => launcher::place(|name| std::env::var(name).ok().filter(|text| !text.is_empty()))?,
        };
        Self::new(task.or(found.0).ok_or(Error::NoGroup)?, tasks.or(found.1).ok_or(Error::NoGroup)?)
    }

    /// Keeps these tasks apart from others that use the same file. A name has at most 255 bytes.
    pub fn named(self, name: impl Into<String>) -> Result<Self> {
        Self { name: name.into(), ..self }.checked()
    }

    /// How long this task waits for the others, from when its own part is ready.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Empty unless one was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// This task's number.
    pub fn task(&self) -> u32 {
        self.task
    }

    /// How many tasks there are.
    pub fn tasks(&self) -> u32 {
        self.tasks
    }

    /// See [`Group::with_timeout`].
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    #[doc(hidden)]
    pub fn checked(self) -> Result<Self> {
        let Self { task, tasks, .. } = self;
        Err(Error::Invalid(if !(1..=MAX_TASKS).contains(&tasks) {
            format!("a group has from 1 to {MAX_TASKS} tasks, not {tasks}")
        } else if task >= tasks {
            format!(
                "there is no task {task} among {tasks}; they are numbered from 0 to {}",
                tasks - 1
            )
        } else if self.name.len() > MAX_NAME {
            format!("a group's name has at most {MAX_NAME} bytes")
        } else {
            return Ok(self);
        }))
    }
}
