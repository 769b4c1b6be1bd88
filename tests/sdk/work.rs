//! The templates `docker` and `desktop`, through their examples. Each takes many minutes on the emulated host.

mod long {
    use std::fs;
    use std::process::Command;

    use serde_json::json;

    use crate::common::{Forkling, Outcome};
    use crate::images::{Registry, TestImage};
    use crate::{ROOT, with_sdk};

    #[test]
    fn a_compose_stack_is_forked_after_a_restart_and_one_migration_is_kept() {
        let (registry, scratch) = (Registry::start(false), tempfile::tempdir().unwrap());
        let layer = scratch.path().join("layer.tar");
        Outcome::of(Command::new(format!("{ROOT}/tests/sdk/postgres-layer.sh")).arg(&layer), &[]).ok();
        let variables = ["PATH=/opt/postgres:/opt/bin", "PGDATA=/var/lib/postgresql/data"];
        let config = json!({"User": "postgres", "Env": variables, "Entrypoint": ["start"]});
        registry.push("library/postgres", "17", &TestImage::new(vec![fs::read(layer).unwrap()], config));

        let forkling = Forkling::with_templates("compose");
        let mirror = forkling.open_egress_to(&registry.host);
        let script = format!("python $ROOT/examples/migrations.py --restart --mirror http://{mirror}");
        let printed = with_sdk(&forkling, &script, scratch.path());
        let said = |name: &str| Vec::from_iter(printed.lines().filter_map(|line| line.strip_prefix(name)));
        assert_eq!(said("failed: "), ["cast", "drop the odd rows"], "{printed}");
        assert_eq!(said("parent: "), said("before: "));
        let (started, data) = said("before: ")[0].split_once('|').unwrap();
        assert_eq!(data, "19.99 $5.00 1,200.50");
        assert_eq!(said("its data: "), [format!("{started}|19.99 5.00 1200.50")]);

        // The answer to a request for TLS shows that PostgreSQL is behind the published port.
        let look = r"docker info -f '{{.Driver}} {{.CgroupVersion}}'
            exec 3<>/dev/tcp/192.0.0.2/5432; printf '\0\0\0\10\4\322\26\57' >&3; head -c1 <&3";
        let (_, kept) = said("paused: ")[0].split_once(' ').unwrap();
        assert_eq!(forkling.ok(&["exec", "-u", "user", kept, "--", "bash", "-c", look]), "overlay2 2\nN");
    }

    #[test]
    fn the_desktop_sdk_works() {
        let report =
            with_sdk(&Forkling::with_templates("desktop"), "pytest -q tests/sdk/desktop.py", ROOT.as_ref());
        assert!(report.contains("2 passed"), "{report}");
    }

    #[test]
    fn a_browser_stays_logged_in_through_a_restart_and_each_fork_goes_its_own_way() {
        let (forkling, scratch) = (Forkling::with_templates("browser"), tempfile::tempdir().unwrap());
        let printed = with_sdk(&forkling, "python $ROOT/examples/browser.py --restart", scratch.path());
        assert_eq!(
            printed,
            "logged in: Cart: []\ntea.png: Cart: ['tea']\ncoffee.png: Cart: ['coffee']\nparent: Cart: []\n"
        );
        let [tea, coffee] =
            ["tea.png", "coffee.png"].map(|name| fs::read(scratch.path().join(name)).unwrap());
        assert!(tea.starts_with(b"\x89PNG") && coffee.starts_with(b"\x89PNG") && tea != coffee);
    }
}
