//! Unmodified MPI programs under `plait exec`, each task on a mount of its own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use plaitfs_tests::{Cluster, Run, patience, programs};
use serde_json::Value;

const TASKS: usize = 3;
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mounts/mpi_io");
const LIBRARIES: [&str; 2] = ["openmpi", "mpich"];

fn compile(cluster: &Cluster, compiler: &str, source: &str, options: &[&str]) {
    let source = format!("{SOURCES}/{source}");
    cluster.command(compiler).args(["-w", "-o", "program", &source]).args(options).succeeds();
}

fn launcher(cluster: &Cluster, library: &str) -> Command {
    let mut launcher = match library {
        "openmpi" => cluster.mpirun(),
        _ => cluster.mpich(),
    };
    launcher.args(["-n", &TASKS.to_string()]);
    launcher
}

fn served(cluster: &Cluster, library: &str, command: &[&str]) -> Command {
    let mut launcher = launcher(cluster, library);
    launcher.arg(programs::plait()).args(["exec", "--"]).args(command);
    launcher
}

/// The task and the text of each record that plaitfs has appended.
fn records(cluster: &Cluster, name: &str) -> Vec<(u64, String)> {
    let mut log = cluster.command(programs::plait());
    let lines = log.args(["log", "--json"]).arg(cluster[0].path(name)).succeeds();
    let all = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter_map(|it| Some((it["task"].as_u64()?, it["text"].as_str()?.into()))).collect()
}

/// Runs the scene "steps" on a file that has a line already.
#[track_caller]
fn assert_steps(cluster: &Cluster, name: &str, mut launcher: Command) {
    fs::write(cluster.main_file(name), "before\n").unwrap();
    launcher.args([&format!("mount%d/{name}"), "steps"]).succeeds();
    let text = fs::read_to_string(cluster.main_file(name)).unwrap();
    let mut lines: Vec<_> = text.strip_prefix("before\n").unwrap().lines().collect();
    let tagged =
        |line: &&str| (line.split(' ').nth(1).unwrap().parse().unwrap(), format!("{line}\n"));
    assert!(lines.iter().map(tagged).eq(records(cluster, name)), "each is under its own task");
    assert_eq!(lines.len(), 100 * (1 + 2 * TASKS));
    for (step, lines) in lines.chunks_mut(1 + 2 * TASKS).enumerate() {
        lines[1..=TASKS].sort();
        let each = |what| (0..TASKS).map(move |task| format!("{what} {task} {step}"));
        let header = format!("header {} {step}", step % TASKS);
        assert_eq!(
            lines,
            [header].into_iter().chain(each("row")).chain(each("footer")).collect::<Vec<_>>()
        );
    }
}

#[test]
fn order_holds_across_barriers_from_c_fortran_and_python() {
    let cluster = Cluster::of(TASKS).lifetime(patience() * 10).start();
    for library in LIBRARIES {
        compile(&cluster, &format!("mpicc.{library}"), "table.c", &[]);
        assert_steps(&cluster, "c.log", served(&cluster, library, &["./program"]));
        for binding in [
            ["-DBINDING=mpi", "-DFILE_TYPE=integer"],
            ["-DBINDING=mpi_f08", "-DFILE_TYPE=type(MPI_File)"],
        ] {
            compile(
                &cluster,
                &format!("mpif90.{library}"),
                "table.f90",
                &["-cpp", binding[0], binding[1]],
            );
            fs::remove_file(cluster[0].path("f.out")).ok();
            assert_steps(&cluster, "f.out", served(&cluster, library, &["./program"]));
        }
        fs::remove_file(cluster[0].path("c.log")).unwrap();
    }
    let python = ["/usr/bin/python3", &format!("{SOURCES}/table.py")];
    assert_steps(&cluster, "python.gz", served(&cluster, "openmpi", &python));
}

#[test]
fn linking_the_library_does_the_same_with_or_without_plait_exec() {
    let cluster = Cluster::of(TASKS).start();
    cluster.command(programs::plait()).args(["library", "lib"]).succeeds();
    let link = ["-Llib", "-Wl,--no-as-needed", "-lplait", "-Wl,-rpath,$ORIGIN/lib"];
    let fortran = ["-cpp", "-DBINDING=mpi", "-DFILE_TYPE=integer"];
    for (compiler, source, options) in
        [("mpif90", "table.f90", &fortran[..]), ("mpicc", "table.c", &[])]
    {
        compile(&cluster, &format!("{compiler}.openmpi"), source, &[options, &link].concat());
        let mut plain = launcher(&cluster, "openmpi");
        plain.arg("./program");
        assert_steps(&cluster, source, plain);
    }
    assert_steps(&cluster, "both.bin", served(&cluster, "openmpi", &["./program"]));

    // Through another library, it comes after libc.
    let script = "echo 'int main() { return puts(\"alive\") < 0; }' | cc -w -xc - -fPIC -shared \
        -o libsolver.so \"$@\" && cc -o indirect -L. -lsolver -Wl,-rpath,.,-rpath,lib && ./indirect";
    assert_eq!(cluster.command("sh").args(["-c", script, "sh"]).args(link).succeeds(), "alive\n");
}

#[test]
fn large_counts_work_whether_or_not_the_library_has_them() {
    let cluster = Cluster::of(TASKS).start();
    for library in LIBRARIES {
        compile(&cluster, &format!("mpicc.{library}"), "large.c", &[]);
        served(&cluster, library, &["./program", &format!("mount%d/{library}")]).succeeds();
        assert_eq!(cluster[0].read(library), "2 2 2\n21 11 1\n0 0 0\n");
        assert_eq!(records(&cluster, library).len(), TASKS);
    }
}

#[test]
fn a_write_through_another_handle_does_not_move_the_pointer() {
    let cluster = Cluster::of(TASKS).lifetime(patience() * 4).start();
    let second = "row 0 0\nrow 1 0\nrow 2 0\nrow 0 1\nrow 1 1\nrow 2 1\n";
    for library in LIBRARIES {
        compile(&cluster, &format!("mpicc.{library}"), "table.c", &[]);
        for (scene, rows) in [("second", second), ("groups", "row 0 0\nrow 2 0\n")] {
            let name = format!("{library}.{scene}");
            served(&cluster, library, &["./program", &format!("mount%d/{name}"), scene]).succeeds();
            assert_eq!(cluster[0].read(&name), format!("{rows:\0<100}end"), "{name}");
        }
    }
}

#[test]
fn random_programs_see_and_leave_what_they_do_without_plaitfs() {
    let seeds: u64 = std::env::var("PLAIT_TEST_PROGRAMS").map_or(12, |it| it.parse().unwrap());
    let first = seeds * std::env::var("PLAIT_TEST_SEED").map_or(0, |it| it.parse().unwrap());
    let limit = patience() * seeds as u32;
    for library in LIBRARIES {
        let cluster = Cluster::of(TASKS).lifetime(limit * 2).start();
        compile(&cluster, &format!("mpicc.{library}"), "random.c", &[]);
        fs::create_dir(cluster.root().join("plain")).unwrap();
        let run = |launcher: &mut Command, pattern: &str| {
            let launcher = launcher.args([pattern, &first.to_string(), &seeds.to_string()]);
            let outcome = launcher.outcome_within(limit);
            assert!(outcome.status.success() && !outcome.stderr.contains("plait:"), "{outcome:?}");
            outcome.stdout
        };
        let expected = run(launcher(&cluster, library).arg("./program"), "plain/%d.dat");
        let seen = run(&mut served(&cluster, library, &["./program"]), "mount%2$d/%1$d.dat");
        assert_eq!(seen.lines().count(), TASKS * seeds as usize);
        seen.lines()
            .zip(expected.lines())
            .for_each(|(seen, expected)| assert_eq!(seen, expected, "{library}"));
        let mut appended = 0;
        for name in (first..first + seeds).map(|seed| format!("{seed}.dat")) {
            let plain = fs::read(cluster.root().join("plain").join(&name)).unwrap();
            assert!(
                fs::read(cluster.main_file(&name)).unwrap() == plain,
                "{library}: {name} differs"
            );
            appended += records(&cluster, &name).len() as u64;
        }
        assert!(appended > seeds, "plaitfs has served only {appended} writes");
    }
}

#[test]
fn a_write_past_the_end_amid_other_tasks_appends_moves_none_of_them() {
    let cluster = Cluster::of(TASKS).lifetime(patience() * 10).start();
    for library in LIBRARIES {
        compile(&cluster, &format!("mpicc.{library}"), "table.c", &[]);
        let mut job =
            served(&cluster, library, &["./program", &format!("mount%d/{library}"), "trailer"]);
        assert!(job.outcome_within(patience() * 5).status.success());
        let text = fs::read_to_string(cluster.main_file(library)).unwrap();
        let rows = text
            .strip_suffix("end")
            .filter(|it| it.len() == 1 << 20)
            .unwrap()
            .trim_end_matches('\0');
        assert_eq!(rows.lines().count(), 2000 * TASKS);
        for task in 0..TASKS {
            let own = rows.lines().filter_map(|line| line.strip_prefix(&format!("row {task} ")));
            assert!(own.eq((0..2000).map(|row| row.to_string())));
        }
    }
}

#[test]
fn bad_arguments_reach_the_programs_error_handler_once() {
    let cluster = Cluster::of(TASKS).start();
    for library in LIBRARIES {
        compile(&cluster, &format!("mpicc.{library}"), "table.c", &[]);
        served(&cluster, library, &["./program", &format!("mount%d/{library}"), "errors"])
            .succeeds();
        assert_eq!(cluster[0].read(library), "row 0 0\nrow 1 0\nrow 2 0\n");
    }
}

/// Runs a scene, and `between` each time that it has printed a line and waits.
fn stepping(cluster: &Cluster, scene: &str, mut between: impl FnMut(usize)) {
    compile(cluster, "mpicc.openmpi", "table.c", &[]);
    let mut job = served(cluster, "openmpi", &["./program", "mount%d/table", scene]);
    let mut job = job.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    for (step, _) in BufReader::new(job.stdout.take().unwrap()).lines().enumerate() {
        between(step);
        job.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }
    assert!(job.wait().unwrap().success());
}

#[test]
fn a_sync_puts_every_tasks_writes_in_the_backing() {
    let cluster = Cluster::of(TASKS).config("merge.interval = '1min'").start();
    let mut lines = 0;
    stepping(&cluster, "synced", |_| {
        lines = fs::read_to_string(cluster.main_file("table")).unwrap().lines().count()
    });
    assert_eq!(lines, TASKS);
}

#[test]
fn a_sync_fails_if_a_silent_rank_may_have_broken_the_order() {
    let cluster = Cluster::of(TASKS).config("merge.interval = '1min'").start();
    stepping(&cluster, "late", |step| {
        if step == 1 {
            cluster[1].suspend();
            cluster[0].sync();
            cluster[1].resume();
        }
    });
    assert_eq!(cluster[0].read("table").lines().count(), 2 * TASKS);
}

#[test]
fn a_file_with_a_lazy_size_stays_the_librarys_and_the_user_is_told() {
    let cluster = Cluster::of(TASKS).config("[[files]]\nmatch = '*'\nsize = 'lazy'").start();
    compile(&cluster, "mpicc.mpich", "table.c", &[]);
    let outcome = served(&cluster, "mpich", &["./program", "mount%d/table", "errors"]).outcome();
    assert!(outcome.status.success() && outcome.stderr.contains("has a lazy size"), "{outcome:?}");
}
