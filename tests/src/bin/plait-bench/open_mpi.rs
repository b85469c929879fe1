//! The same appends through `MPI_File_write_shared`, with Open MPI's per-rank logs.

use std::fs;
use std::time::Duration;

use plaitfs_tests::{Cluster, Run, programs};

use crate::appends::{Job, WRITERS};
use crate::measure::{Effort, HOUR, Side, fresh_name, ranks};
use crate::table::{Table, Target};

pub fn rate(effort: Effort, length: usize, records: usize) -> Table {
    let (job, cluster) = (Job::new(length, effort.size(records)), ranks(WRITERS).start());
    fs::write(cluster.root().join("write_shared.c"), include_str!("write_shared.c")).unwrap();
    let mut compiler = cluster.command(programs::open_mpi("mpicc"));
    compiler.args(["-O2", "-o", "write_shared", "write_shared.c"]).succeeds();
    for (rank, stream) in job.streams.iter().enumerate() {
        let path = cluster.root().join(format!("records{rank}"));
        fs::write(&path, stream).unwrap();
        fs::File::open(path).unwrap().sync_all().unwrap();
    }
    let target = if length == 100 { Target::AtLeast(5.0) } else { Target::None };
    let sides = [
        Side::new("plaitfs", Target::None, || job.on_plait(&cluster)),
        Side::new("Open MPI, `sharedfp individual`", target, || run(&job, &cluster)),
    ];
    effort.compare(&job.describe(), job.records(), "Records", &sides)
}

fn run(job: &Job, cluster: &Cluster) -> Duration {
    let output = cluster.root().join(fresh_name());
    let mut mpirun = cluster.command(programs::open_mpi("mpirun"));
    mpirun.args(programs::MPIRUN_OPTIONS.split(' '));
    mpirun.args(["--mca", "io", "ompio", "--mca", "sharedfp", "individual"]);
    mpirun.args(["-n", &WRITERS.to_string(), "./write_shared"]).arg(&output);
    mpirun.args([job.length, job.records() / WRITERS].map(|number| number.to_string()));
    let outcome = mpirun.outcome_within(HOUR);
    assert!(outcome.status.success(), "{outcome:?}");
    job.check(&output);
    fs::remove_file(output).unwrap();
    Duration::from_secs_f64(outcome.stdout.trim().parse().unwrap())
}
