//! What a launcher's variables say of a process. The programs of plaitfs share this; it is not an API.

use crate::{Error, Result};

/// The variables that hold a task's number, the count in its step, and the count in its job. An `mpirun`
/// inside a batch job inherits the job's own, so the schedulers come last.
const LAUNCHERS: [(&str, &str, &str); 7] = [
    ("PLAIT_TASK", "PLAIT_TASKS", "PLAIT_TASKS"),
    (TORCH, "WORLD_SIZE", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_SIZE"),
    ("PBS_VNODENUM", "PBS_NP", "PBS_NP"),
];
/// Scripts use this name for their own ends, so it counts only beside `LOCAL_RANK`, which `torchrun` sets too.
const TORCH: &str = "RANK";
const ELEMENT: &str = "SLURM_ARRAY_TASK_ID";
/// The same in PBS Professional, Torque, LSF and Grid Engine.
const OTHER_ELEMENTS: [&str; 4] = ["PBS_ARRAY_INDEX", "PBS_ARRAYID", "LSB_JOBINDEX", "SGE_TASK_ID"];

/// The launchers that have left their variables, innermost first.
fn launchers(
    is_set: impl Fn(&str) -> bool,
) -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    LAUNCHERS.into_iter().filter(move |it| is_set(it.0) && (it.0 != TORCH || is_set("LOCAL_RANK")))
}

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
    if let Some((name, step, job)) = launchers(|name| variable(name).is_some()).next() {
        task = number(name)?;
        tasks = [step, job].iter().find_map(|size| number(size).transpose()).transpose()?;
    }
    let is_chosen = variable(LAUNCHERS[0].0).is_some();
    let lone = !is_chosen && task.unwrap_or(0) == 0 && tasks.unwrap_or(1) == 1;
    if lone && let Some(element) = number(ELEMENT)? {
        let first = number("SLURM_ARRAY_TASK_MIN")?.unwrap_or(0);
        let step = number("SLURM_ARRAY_TASK_STEP")?.unwrap_or(1).max(1);
        return Ok((Some(element.saturating_sub(first) / step), number("SLURM_ARRAY_TASK_COUNT")?));
    }
    Ok((task, tasks))
}

/// The task that a process's records name, and its job. Unlike a place in a group, an element keeps its
/// own number.
pub fn task_and_job(environment: &[u8]) -> (Option<u32>, Option<u32>) {
    // Every new writer waits for this, so the environment is split only once.
    let prefixes = [
        "PLAIT_",
        "RANK",
        "LOCAL_",
        "WORLD_",
        "OMPI_COMM",
        "PMI_",
        "SLURM_",
        "JSM_",
        "PBS_",
        "LSB_",
        "SGE_",
        "JOB_",
    ];
    let entries = environment.split(|byte| *byte == 0);
    let entries =
        entries.filter(|entry| prefixes.iter().any(|it| entry.starts_with(it.as_bytes())));
    let variables: Vec<_> =
        entries.filter_map(|it| str::from_utf8(it).ok()?.split_once('=')).collect();
    let text = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1);
    let number = |name: &str| text(name)?.parse::<u32>().ok();

    let found: Vec<_> = launchers(|name| number(name).is_some()).collect();
    let task = found.first().and_then(|it| number(it.0));
    // Outside an array, LSF's element is 0.
    let element = |name: &str| number(name).filter(|it| *it != 0 || name != "LSB_JOBINDEX");
    let element = [ELEMENT].into_iter().chain(OTHER_ELEMENTS).find_map(element);
    // In an array of jobs of one task each, it is the element that tells them apart.
    let lone = task.unwrap_or(0) == 0
        && number(LAUNCHERS[0].0).is_none()
        && found.iter().filter_map(|it| number(it.2)).all(|count| count == 1);
    let element = element.filter(|_| lone);

    // As in `1234[5].server`.
    let leading = |name| text(name)?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    let job = number("PLAIT_JOB")
        .or_else(|| element.and(number("SLURM_ARRAY_JOB_ID")))
        .or_else(|| ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"].into_iter().find_map(leading))
        .or_else(|| text("SGE_TASK_ID").and(number("JOB_ID")));
    (element.or(task), job.filter(|job| *job != 0))
}

/// How many tasks MPI or Slurm launched together with this process.
pub fn step_size() -> Option<u32> {
    LAUNCHERS[2..5].iter().find_map(|it| std::env::var(it.1).ok()?.parse().ok())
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
            ("RANK=5 LOCAL_RANK=1 WORLD_SIZE=16", (Some(5), Some(16))),
            ("RANK=5", (Some(0), Some(8))),
            ("PMI_RANK=1 PLAIT_TASK=2 PLAIT_TASKS=3", (Some(2), Some(3))),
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
    fn records_name_the_task_and_job_that_each_launcher_gives() {
        let array = "SLURM_JOB_ID=95 SLURM_ARRAY_JOB_ID=90 SLURM_ARRAY_TASK_ID=7 SLURM_PROCID=0";
        for (environment, task, job) in [
            ("HOME=/ JOB_ID=4 RANK=3", None, None),
            ("SLURM_PROCID=0 PMI_RANK=3", Some(3), None),
            (&format!("{array} SLURM_NTASKS=1"), Some(7), Some(90)),
            (&format!("{array} SLURM_NTASKS=2"), Some(0), Some(95)),
            (&format!("{array} PLAIT_TASK=0 PLAIT_JOB=8"), Some(0), Some(8)),
            ("SLURM_JOB_ID=9 SLURM_PROCID=1 RANK=13 LOCAL_RANK=5", Some(13), Some(9)),
            ("PBS_JOBID=1234[5].head PBS_ARRAY_INDEX=5", Some(5), Some(1234)),
            ("PBS_JOBID=1234[5].head PBS_ARRAYID=5 PBS_VNODENUM=0 PBS_NP=1", Some(5), Some(1234)),
            ("PBS_JOBID=1234.head PBS_VNODENUM=3 PBS_NP=4", Some(3), Some(1234)),
            ("LSB_JOBID=77 LSB_JOBINDEX=0", None, Some(77)),
            ("LSB_JOBID=77 LSB_JOBINDEX=2", Some(2), Some(77)),
            ("LSB_JOBID=77 LSB_JOBINDEX=0 JSM_NAMESPACE_RANK=6", Some(6), Some(77)),
            ("JOB_ID=4 SGE_TASK_ID=undefined", None, Some(4)),
            ("JOB_ID=4 SGE_TASK_ID=11", Some(11), Some(4)),
        ] {
            let found = task_and_job(environment.replace(' ', "\0").as_bytes());
            assert_eq!(found, (task, job), "{environment}");
        }
    }

    #[test]
    fn a_variable_that_is_no_number_is_named() {
        assert_eq!(place("PMI_RANK=x").unwrap_err().to_string(), "PMI_RANK is \"x\", not a number");
    }
}
