//! A task's place among those that make an ordered call together.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// One rank must hold a call from each.
const MAX_TASKS: u32 = 50_000;
const MAX_NAME: usize = 255;

/// The variables that hold a task's number, and the count. An `mpirun` inside a batch job inherits the
/// job's own, so Slurm comes last.
const LAUNCHERS: [(&str, &[&str]); 3] = [
    ("OMPI_COMM_WORLD_RANK", &["OMPI_COMM_WORLD_SIZE"]),
    ("PMI_RANK", &["PMI_SIZE"]),
    ("SLURM_PROCID", &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]),
];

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

    /// The place that Open MPI, MPICH or Slurm has given this process. In an array of jobs of one task
    /// each, the tasks are the array's elements.
    pub fn from_env() -> Result<Self> {
        Self::from_env_except(None, None)
    }

    /// Asks the launcher only for what is not given.
    pub fn from_env_except(task: Option<u32>, tasks: Option<u32>) -> Result<Self> {
        let found = match (task, tasks) {
            (Some(_), Some(_)) => (None, None),
            _ => launched(|name| std::env::var(name).ok().filter(|text| !text.is_empty()))?,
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

/// The task's number and the count, as far as the environment has them.
fn launched(variable: impl Fn(&str) -> Option<String>) -> Result<(Option<u32>, Option<u32>)> {
    let number = |name: &str| {
        let parse = |text: String| {
            text.parse().map_err(|_| Error::Invalid(format!("{name} is {text:?}, not a number")))
        };
        variable(name).map(parse).transpose()
    };
    let (mut task, mut tasks): (Option<u32>, _) = (None, None);
    if let Some((rank, sizes)) = LAUNCHERS.into_iter().find(|(rank, _)| variable(rank).is_some()) {
        task = number(rank)?;
        tasks = sizes.iter().find_map(|size| number(size).transpose()).transpose()?;
    }
    let lone = task.unwrap_or(0) == 0 && tasks.unwrap_or(1) == 1;
    if lone && let Some(element) = number("SLURM_ARRAY_TASK_ID")? {
        let first = number("SLURM_ARRAY_TASK_MIN")?.unwrap_or(0);
        let step = number("SLURM_ARRAY_TASK_STEP")?.unwrap_or(1).max(1);
        return Ok((Some(element.saturating_sub(first) / step), number("SLURM_ARRAY_TASK_COUNT")?));
    }
    Ok((task, tasks))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(environment: &str) -> Result<(Option<u32>, Option<u32>)> {
        launched(|name| {
            let value = |pair: &str| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned());
            environment.split(' ').find_map(value)
        })
    }

    #[test]
    fn the_innermost_launcher_gives_both_numbers() {
        let job = "SLURM_PROCID=0 SLURM_NTASKS=8";
        for (inner, expected) in [
            ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", (Some(2), Some(3))),
            ("PMI_RANK=1 PMI_SIZE=4", (Some(1), Some(4))),
            ("PMI_RANK=1", (Some(1), None)),
            ("SLURM_STEP_NUM_TASKS=2", (Some(0), Some(2))),
            ("SLURM_ARRAY_TASK_ID=5 SLURM_ARRAY_TASK_COUNT=9", (Some(0), Some(8))),
        ] {
            assert_eq!(place(&format!("{job} {inner}")).unwrap(), expected, "{inner}");
        }
    }

    #[test]
    fn the_elements_of_an_array_are_numbered_from_zero() {
        let array = "SLURM_PROCID=0 SLURM_ARRAY_TASK_ID=7 SLURM_ARRAY_TASK_MIN=1 \
            SLURM_ARRAY_TASK_STEP=2 SLURM_ARRAY_TASK_COUNT=5";
        assert_eq!(place(array).unwrap(), (Some(3), Some(5)));
    }

    #[test]
    fn a_variable_that_is_no_number_is_named() {
        assert_eq!(place("PMI_RANK=x").unwrap_err().to_string(), "PMI_RANK is \"x\", not a number");
    }
}
