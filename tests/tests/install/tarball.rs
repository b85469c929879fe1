//! The tarball, for a user without root.

use crate::machine::{on_a_new_machine, package};

#[test]
fn a_user_unpacks_the_tarball_anywhere_loads_its_module_and_runs_the_main_job() {
    let script = r#"
        install -m 644 "$FILE" /plaitfs.tar.gz
        as_researcher '
            tar xf /plaitfs.tar.gz
            mv plaitfs-* moved
            set +u
            source /etc/profile.d/modules.sh
            module use ~/moved/modulefiles
            module load plaitfs
            main_job
            man -w plait-run
            man -w bash > /dev/null
            plait config check $PLAITFS_ROOT/share/plait/plait.toml >&2
            plait doctor shared node0 --rail 127.0.0.1 >&2
            module unload plaitfs
            type -P plait || echo unloaded'"#;
    let expected = "/researcher/moved/bin/plait merged 3000 lines\n\
        /researcher/moved/share/man/man1/plait-run.1.gz\nunloaded\n";
    assert_eq!(on_a_new_machine(&package(".tar.gz"), script), expected);
}
