//! One MPI program, under `plait exec` and on the bare backing.

use std::fs;
use std::time::Duration;

use plaitfs_tests::{Run, programs};

use crate::measure::{Effort, HOUR, Side, fresh_name, ranks};
use crate::table::{Table, Target};

const TASKS: usize = 4;
const LEN: usize = 100;

/// `call` is "shared" or "ordered".
pub fn writes(effort: Effort, call: &str, each: usize, target: f64) -> Table {
    let (cluster, each) = (ranks(TASKS).start(), effort.size(each));
    fs::write(cluster.root().join("mpi_io.c"), include_str!("mpi_io.c")).unwrap();
    let mut compiler = cluster.command(programs::open_mpi("mpicc"));
    compiler.args(["-O2", "-o", "mpi_io", "mpi_io.c"]).succeeds();
    let run = |served: bool| {
        let (name, mut mpirun) = (fresh_name(), cluster.mpirun());
        mpirun.args(["--mca", "io", "ompio", "--mca", "sharedfp", "lockedfile"]);
        mpirun.args(["-n", &TASKS.to_string()]);
        let mut path = cluster.main_file(&name);
        if served {
            mpirun.arg(programs::plait()).args(["exec", "--"]);
            path = format!("mount%d/{name}").into();
        }
        mpirun.args(["./mpi_io", call]).arg(path).arg(each.to_string());
        let outcome = mpirun.outcome_within(HOUR);
        assert!(outcome.status.success() && !outcome.stderr.contains("plait:"), "{outcome:?}");
        let (bytes, mut counts) = (fs::read(cluster.main_file(&name)).unwrap(), [0; TASKS]);
        for (number, record) in bytes.chunks(LEN).enumerate() {
            let task = usize::from(record[0] - b'a');
            assert!(record == [record[0]; LEN] && (call == "shared" || task == number % TASKS));
            counts[task] += 1;
        }
        assert_eq!(counts, [each; TASKS]);
        fs::remove_file(cluster[0].path(name)).unwrap();
        Duration::from_secs_f64(outcome.stdout.trim().parse().unwrap())
    };
    let sides = [
        Side::new("under `plait exec`", Target::None, || run(true)),
        Side::new("Open MPI's `lockedfile`, on the backing", Target::AtLeast(target), || {
            run(false)
        }),
    ];
    let job = format!(
        "{TASKS} tasks each call `MPI_File_write_{call}` {each} times with {LEN} B, from open to close."
    );
    effort.compare(&job, each * TASKS, "Writes", &sides)
}
