//! What a launcher's variables say of a process. The programs of plaitfs share this; it is not an API.

use crate::{Error, Result};

/// The variables that hold a task's number, the count in its step, and the count in its job. An `mpirun`
/// inside a batch job inherits the job's own, so Slurm comes last.
const LAUNCHERS: [(&str, &str, &str); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
];
const ELEMENT: &str = "SLURM_ARRAY_TASK_ID";

/// The task's number and the count, as far as the environment has them.
pub(crate) fn place(
    variable: impl Fn(&str) -> Option<String>,
) -> Result<(Option<u32>, Option<u32>)> {
    let number = |name: &str| {
        let parse = |text: String| {
            text.parse().map_err(|_| Error::Invalid(format!("{name} is {text:?}, not a number")))
        };
        variable(name).map(parse).transpose()
    };
    let (mut task, mut tasks): (Option<u32>, _) = (None, None);
    if let Some((name, step, job)) = LAUNCHERS.into_iter().find(|it| variable(it.0).is_some()) {
        task = number(name)?;
        tasks = [step, job].iter().find_map(|size| number(size).transpose()).transpose()?;
    }
    let lone = task.unwrap_or(0) == 0 && tasks.unwrap_or(1) == 1;
    if lone && let Some(element) = number(ELEMENT)? {
        let first = number("SLURM_ARRAY_TASK_MIN")?.unwrap_or(0);
        let step = number("SLURM_ARRAY_TASK_STEP")?.unwrap_or(1).max(1);
        return Ok((Some(element.saturating_sub(first) / step), number("SLURM_ARRAY_TASK_COUNT")?));
    }
    Ok((task, tasks))
}

/// The task that a process's records name. Unlike a place in a group, an element keeps its own number.
pub fn task(environment: &[u8]) -> Option<u32> {
    let number = |name: &str| {
        let value = |entry: &[u8]| {
            let value = entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
            str::from_utf8(value).ok()?.parse().ok()
        };
        environment.split(|byte| *byte == 0).find_map(value)
    };
    let (task, element) = (LAUNCHERS.iter().find_map(|it| number(it.0)), number(ELEMENT));
    // In an array of jobs of one task each, it is the element that tells them apart.
    let lone = task == Some(0) && LAUNCHERS.iter().filter_map(|it| number(it.2)).all(|n| n == 1);
    element.filter(|_| lone).or(task).or(element)
}

/// How many tasks were launched together with this process.
pub fn step_size() -> Option<u32> {
    LAUNCHERS.iter().find_map(|it| std::env::var(it.1).ok()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(environment: &str) -> Result<(Option<u32>, Option<u32>)> {
        super::place(|name| {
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
    fn records_name_the_element_only_in_an_array_of_lone_tasks() {
        assert_eq!(task(b"SLURM_PROCID=0\0SLURM_NTASKS=1\0SLURM_ARRAY_TASK_ID=7"), Some(7));
        assert_eq!(task(b"SLURM_PROCID=0\0SLURM_NTASKS=2\0SLURM_ARRAY_TASK_ID=7"), Some(0));
        assert_eq!(task(b"SLURM_PROCID=0\0PMI_RANK=3"), Some(3));
    }

    #[test]
    fn a_variable_that_is_no_number_is_named() {
        assert_eq!(place("PMI_RANK=x").unwrap_err().to_string(), "PMI_RANK is \"x\", not a number");
    }
}
