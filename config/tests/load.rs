//! Loading, as a user meets it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Parser;
use plaitfs_config::{Config, Environment, Flags, Pointer, Records, Rule, Size};

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    flags: Flags,
}

struct Machine(tempfile::TempDir);

impl Machine {
    fn new() -> Self {
        Machine(tempfile::tempdir().unwrap())
    }

    /// A machine whose administrator wrote `text`.
    fn with(text: &str) -> Self {
        let machine = Machine::new();
        machine.write("etc/plait.toml", text);
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    fn load(&self, variables: &[(&str, &str)], arguments: &[&str]) -> Result<Config, String> {
        let home = ("HOME".into(), self.path("home").into());
        let variables = variables.iter().map(|(k, v)| (k.into(), v.into())).chain([home]).collect();
        let flags = Command::parse_from(["plait"].iter().chain(arguments)).flags;
        Config::load_in(&flags, &Environment { variables, system_dir: self.path("etc") })
            .map_err(|error| error.to_string())
    }
}

fn load(text: &str) -> Result<Config, String> {
    Machine::with(text).load(&[], &[])
}

/// What `show` prints, without the sources.
fn values(config: &Config) -> toml::Table {
    config.show().parse().unwrap()
}

const EXAMPLE: &str = include_str!("../../packaging/plait.toml");

#[test]
fn flags_override_variables_which_override_the_file() {
    let machine = Machine::with("[merge]\ninterval = '1s'\naggregators = 2\ndeadline = '9s'\n");
    let variables =
        [("PLAIT_MERGE_INTERVAL", "2s"), ("PLAIT_MERGE_AGGREGATORS", "3"), ("PLAIT_OTHER", "x")];
    let config = machine.load(&variables, &["--interval", "3s"]).unwrap();
    assert_eq!(config.merge.interval, Duration::from_secs(3));
    assert_eq!(config.merge.aggregators, 3);
    assert_eq!(config.merge.deadline, Duration::from_secs(9));
    assert_eq!(config.merge.stripe_size, 1 << 20);
    let shown = config.show();
    for (key, source) in [
        ("interval", "# --interval"),
        ("aggregators", "# PLAIT_MERGE_AGGREGATORS"),
        ("deadline", "plait.toml:4"),
        ("stripe_size", "# default"),
    ] {
        assert!(shown.lines().any(|l| l.starts_with(key) && l.ends_with(source)), "{shown}");
    }
}

#[test]
fn every_flag_reaches_its_key() {
    let arguments = "--journal-dir /j --journal-max-size 8M --rail a --rail b,c --provider tcp \
        --interval 5ms --stripe-size 4k --aggregators 64 --deadline 1min --allow-other --log-level WARN \
        --local-locks --profile --metrics 9477 --ports 7000:7099";
    let config = Machine::new().load(&[], &arguments.split(' ').collect::<Vec<_>>()).unwrap();
    let expected = "allow_other = true\nlocal_locks = true\nlog_level = 'warn'\nprofile = true
        metrics = { listen = '127.0.0.1:9477' }
        journal = { dir = '/j', max_size = '8MiB' }
        merge = { interval = '5ms', stripe_size = '4KiB', aggregators = 64, deadline = '1m' }
        fabric = { provider = 'tcp', rails = ['a', 'b', 'c'], ports = '7000-7099' }";
    assert_eq!(values(&config), expected.parse().unwrap());
}

#[test]
fn the_search_goes_from_the_flag_to_the_user_to_the_system() {
    let machine = Machine::with("merge.aggregators = 1");
    let found = |v: &[(&str, &str)], a: &[&str]| machine.load(v, a).unwrap().merge.aggregators;
    assert_eq!(found(&[], &[]), 1);
    machine.write("home/.config/plait/plait.toml", "merge.aggregators = 2");
    assert_eq!(found(&[], &[]), 2);
    machine.write("xdg/plait/plait.toml", "merge.aggregators = 3");
    assert_eq!(found(&[("XDG_CONFIG_HOME", machine.path("xdg").to_str().unwrap())], &[]), 3);
    let by_variable = machine.write("a.toml", "merge.aggregators = 5");
    let by_flag = machine.write("b.toml", "merge.aggregators = 6");
    assert_eq!(found(&[("PLAIT_CONFIG", &by_variable)], &[]), 5);
    assert_eq!(found(&[("PLAIT_CONFIG", &by_variable)], &["--config", &by_flag]), 6);
    let missing = machine.load(&[], &["--config", "missing.toml"]).unwrap_err();
    assert!(missing.starts_with("missing.toml: cannot read"), "{missing}");
}

#[test]
fn paths_expand_the_home_directory_and_variables() {
    let machine = Machine::with("backing = '~/b'\nmountpoint = 'm'\njournal.dir = '/$A/${A}x/$$A'");
    let config = machine.load(&[("A", "a")], &[]).unwrap();
    assert_eq!(config.backing, Some(machine.path("home/b")));
    assert_eq!(config.mountpoint, Some(machine.path("etc/m")));
    assert_eq!(config.journal.dir, Some("/a/ax/$A".into()));

    let unset = machine.load(&[("A", "")], &[]).unwrap_err();
    assert!(unset.contains("plait.toml:3: journal.dir: $A is not set"), "{unset}");
    let overridden = machine.load(&[], &["--journal-dir", "/cost$5"]).unwrap();
    assert_eq!(overridden.journal.dir, Some("/cost$5".into()));
}

#[test]
fn a_mistake_is_refused_in_one_line_with_its_place_and_its_fix() {
    for (text, line, words) in [
        ("[merge]\nintervall = '1s'", 2, "key is `merge.interval`"),
        ("stripe_size = '1MiB'", 1, "key is `merge.stripe_size`"),
        ("journal_dir = '/j'", 1, "key is `journal.dir`"),
        ("[fabric]\nrail = 'ib0'", 2, "key is `fabric.rails`"),
        ("[merge]\nbacking = '/b'", 2, "`backing`, above the first table"),
        ("\n[jornal]\ndir = '/j'", 2, "nearest is `journal`"),
        ("[[file]]\nmatch = '*'", 1, "nearest is `files`"),
        ("[files]\nmatch = '*'", 1, "[[files]]"),
        ("[[files]]\nmatch = '*'\nrecord = 'lines'", 3, "key is `files.records`"),
        ("[[files]]\nmatch = '*'\nrecords = 'line'", 3, "writes, lines, close"),
        ("[[files]]\nmatch = '['", 2, "not a pattern"),
        ("[[files]]\nmatch = 'logs/'", 2, "logs/**"),
        ("\n[[files]]\nrecords = 'lines'", 2, "needs a pattern"),
        ("[merge]\ninterval = 100", 2, "needs a unit"),
        ("[merge]\ninterval = 100ms", 2, "not TOML"),
        ("[merge]\nstripe_size = '1MB'", 2, "multiple of 4KiB"),
        ("[merge]\naggregators = 0", 2, "from 1 to 64"),
        ("[journal]\nmax_size = '1MiB'", 2, "give 8MiB to"),
        ("fabric.rails = 'a b c d e f g h i'", 1, "at most 8"),
        ("fabric.rails = ['a', 'a']", 1, "twice"),
        ("fabric.rails = ['']", 1, "empty"),
        ("fabric.ports = '7099-7000'", 1, "range of ports"),
        ("fabric.ports = '0-70000'", 1, "range of ports"),
        ("backing =\u{a0}'/b'", 1, "non-breaking space"),
        ("backing = “/b”", 1, "curly quote"),
        ("backing = ''", 1, "empty"),
        ("backing = '${A'", 1, "${NAME}"),
        ("\"a\\nb\" = 1", 1, "unknown key `a\\nb`"),
    ] {
        let error = load(text).unwrap_err();
        assert!(error.contains(&format!("plait.toml:{line}: ")), "{text}: {error}");
        assert!(error.contains(words) && !error.contains('\n'), "{text}: {error}");
    }
}

#[test]
fn a_bad_flag_or_variable_is_named() {
    let flag = Machine::new().load(&[], &["--deadline", "soon"]).unwrap_err();
    assert!(flag.starts_with("--deadline: \"soon\""), "{flag}");
    let variable = Machine::new().load(&[("PLAIT_LOG_LEVEL", "loud")], &[]).unwrap_err();
    assert!(variable.starts_with("PLAIT_LOG_LEVEL: \"loud\""), "{variable}");
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let saved = format!("\u{feff}{}", "[merge]\naggregators = 7\n".replace('\n', "\r\n"));
    assert_eq!(load(&saved).unwrap().merge.aggregators, 7);
}

#[test]
fn an_endless_file_is_refused() {
    let error = Config::check(Path::new("/dev/zero")).unwrap_err().to_string();
    assert!(error.contains("at most 1MiB"), "{error}");
}

#[test]
fn the_first_matching_rule_wins_and_then_the_built_in_ones() {
    let rules = "files = [
        { match = 'raw/*.log', records = 'writes' },
        { match = '*.{dat,log}', pointer = 'shared' },
        { match = '*.dat', records = 'close' },
        { match = '/deep/**', records = 'close', size = 'lazy' },
        { match = 'plain.out', pointer = 'private' },
    ]";
    let files = load(rules).unwrap().files;
    for (path, records, pointer) in [
        ("raw/a.log", Records::Writes, Pointer::Auto),
        ("raw/more/a.log", Records::Lines, Pointer::Shared),
        ("x/a.dat", Records::Auto, Pointer::Shared),
        ("deep/x/y", Records::Close, Pointer::Private),
        ("a.csv", Records::Lines, Pointer::Private),
        ("a.csv.gz", Records::Close, Pointer::Private),
        ("a.csv/inside", Records::Auto, Pointer::Private),
        ("job.out", Records::Lines, Pointer::Auto),
        ("plain.out", Records::Lines, Pointer::Private),
    ] {
        assert_eq!(files.rule(Path::new(path)), Rule { records, pointer }, "{path}");
        assert_eq!(files.size(Path::new(path)) == Size::Lazy, path.starts_with("deep"), "{path}");
    }
}

#[test]
fn the_example_holds_the_defaults() {
    assert_eq!(values(&load(EXAMPLE).unwrap()), values(&Config::default()));
}

#[test]
fn the_example_loads_uncommented_and_what_is_shown_reads_back() {
    let uncomment = |line: &'static str| line.strip_prefix('#').filter(|l| !l.starts_with(' '));
    let lines: Vec<_> = EXAMPLE.lines().map(|line| uncomment(line).unwrap_or(line)).collect();
    let config = Machine::with(&lines.join("\n")).load(&[("USER", "a\"$b\n#")], &[]).unwrap();
    assert_eq!(config.fabric.rails, ["ib0", "10.2.0.0/16"]);
    let again = load(&config.show()).unwrap();
    assert_eq!(again.journal.dir, Some("/local/a\"$b\n#/plait".into()));
    assert_eq!(values(&again), values(&config));
}
