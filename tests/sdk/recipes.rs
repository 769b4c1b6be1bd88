//! The recipes that add a language, built against a mirror of Debian on loopback.

mod long {
    use std::fs;
    use std::path::Path;
    use std::process::Command;

    use crate::common::{Forkling, Outcome};
    use crate::images::server;
    use crate::{ROOT, with_sdk};

    fn build_and_try(language: &str, package: &str) {
        let mirror = tempfile::tempdir().unwrap();
        let mut fill = Command::new(format!("{ROOT}/tests/sdk/debian-mirror.sh"));
        Outcome::of(fill.arg(mirror.path()).arg(package), &[]).ok();
        let folder = mirror.path().to_owned();
        let proxy = server::serve(move |request| {
            let address = request.target.replace("http://", "").replace("%2b", "+").replace("%7e", "~");
            let name = match address.rsplit_once('/') {
                Some((_, package)) if address.contains("/pool/") => format!("pool/{package}"),
                _ => format!("lists/{}", address.replace('/', "_")),
            };
            fs::read(folder.join(name))
                .map_or(("404 Not Found".into(), Vec::new()), |file| ("200 OK".into(), file))
        });

        let forkling = Forkling::with_templates(&format!("recipe-{language}"));
        let proxy = forkling.open_egress_to(&proxy);
        let script = format!(
            "forkling template build with-{language} -f examples/templates/{language}.Dockerfile --memory 1G \
                --build-arg http_proxy=http://{proxy}
            pytest -q tests/sdk/recipes.py -k with_{language}"
        );
        let report = with_sdk(&forkling, &script, Path::new(ROOT));
        assert!(report.contains("1 passed"), "{report}");
    }

    #[test]
    fn r_is_added() {
        build_and_try("r", "r-base-core");
    }

    #[test]
    fn java_is_added() {
        build_and_try("java", "default-jdk-headless");
    }
}
