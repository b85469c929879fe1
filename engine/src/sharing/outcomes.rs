//! The ways in which a round fails.

use rustix::io::Errno;

use crate::Error;

/// How many runs of missing tasks an error names.
const MAX_NAMED: usize = 64;

pub fn removed() -> Error {
    Error::new(Errno::NOENT, "the file was removed")
}

pub fn cancelled() -> Error {
    Error::new(Errno::CANCELED, "the part was withdrawn")
}

/// The one kind of failure after which a round may have taken effect.
pub fn uncertain(message: impl Into<String>) -> Error {
    Error::new(Errno::INPROGRESS, message)
}

/// `present` is in order.
pub fn name_missing(present: impl Iterator<Item = u32>, tasks: u32) -> String {
    let (mut names, mut next, mut count) = (Vec::new(), 0, 0);
    for task in present.chain([tasks]) {
        match task.saturating_sub(next) {
            0 => {}
            few @ 1..=8 => names.extend((next..next + few).map(|task| task.to_string())),
            _ => names.push(format!("{next}-{}", task - 1)),
        }
        count += task.saturating_sub(next);
        next = task.saturating_add(1);
    }
    if names.len() > MAX_NAMED {
        names.truncate(MAX_NAMED);
        names.push(format!("... ({count} in all)"));
    }
    format!("{} {}", if count == 1 { "task" } else { "tasks" }, names.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_tasks_are_named_briefly() {
        assert_eq!(name_missing([0, 2].into_iter(), 3), "task 1");
        assert_eq!(name_missing([2, 4].into_iter(), 500), "tasks 0, 1, 3, 5-499");
        let odd = name_missing((0..10_000).step_by(2), 10_000);
        assert!(
            odd.starts_with("tasks 1, 3, ") && odd.ends_with("127, ... (5000 in all)"),
            "{odd}"
        );
    }
}
