//! The same appends through `MPI_File_write_shared`.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::time::Duration;

use plaitfs_tests::{Cluster, Run, programs, records};

use crate::job::{Job, WRITERS};
use crate::measure::{HOUR, Timing, fresh_name};

#[derive(Clone, Copy)]
pub enum Library {
    /// With this `sharedfp` component.
    OpenMpi(&'static str),
    Mpich,
}

pub struct Mpi<'a> {
    cluster: &'a Cluster,
    library: Library,
    program: String,
    /// The runs that left a wrong file. Only `individual` may, which orders records by a coarse clock.
    damaged: &'a Cell<usize>,
}

impl<'a> Mpi<'a> {
    /// None if the library is not installed.
    pub fn compile(
        cluster: &'a Cluster,
        library: Library,
        damaged: &'a Cell<usize>,
    ) -> Option<Self> {
        let compiler = match library {
            Library::OpenMpi(_) => programs::open_mpi("mpicc"),
            Library::Mpich => Path::new("/usr/bin/mpicc.mpich").canonicalize().ok()?,
        };
        let program = format!("./{}", fresh_name());
        fs::write(cluster.root().join("write_shared.c"), include_str!("write_shared.c")).unwrap();
        cluster.command(compiler).args(["-O2", "-o", &program, "write_shared.c"]).succeeds();
        Some(Self { cluster, library, program, damaged })
    }

    pub fn run(&self, job: &Job) -> Timing {
        let output = self.cluster.root().join(fresh_name());
        let mut mpirun = match self.library {
            Library::OpenMpi(pointer) => {
                let mut mpirun = self.cluster.mpirun();
                mpirun.args(["--mca", "io", "ompio", "--mca", "sharedfp", pointer]);
                mpirun
            }
            Library::Mpich => {
                let mut mpirun = self.cluster.command("mpirun.mpich");
                mpirun.args(["-hosts", "127.0.0.1", "-iface", "lo"]).env("UCX_TLS", "self,sm");
                mpirun
            }
        };
        mpirun.args(["-n", &WRITERS.to_string(), &self.program]).args([&job.input, &output]);
        mpirun.args([job.length, job.count].map(|number| number.to_string()));
        let outcome = mpirun.outcome_within(HOUR);
        assert!(outcome.status.success(), "{outcome:?}");
        if let Library::OpenMpi("individual") = self.library {
            let found = records::check(fs::File::open(&output).unwrap());
            let is_sound = found.is_ok_and(|found| found.len() == job.records());
            self.damaged.update(|runs| runs + usize::from(!is_sound));
            fs::remove_file(&output).unwrap();
        } else {
            job.check_and_remove(&output, &output);
        }
        let times =
            outcome.stdout.lines().find_map(|line| line.strip_prefix("seconds ")?.split_once(' '));
        let seconds = |text: &str| Duration::from_secs_f64(text.parse().unwrap());
        times
            .map(|(total, blocked)| Timing { total: seconds(total), blocked: seconds(blocked) })
            .unwrap()
    }
}
