//! A Python sandbox on its way from one machine to the next.

use crate::common::Forkling;
use crate::common::s3::S3;
use crate::shared::share;

mod long {
    use super::*;

    #[test]
    fn a_python_sandbox_goes_on_at_a_second_daemon_after_the_first_ones_home_is_deleted() {
        let (_share, s3) = (share(), S3::start());
        let [mut first, mut second] = ["mover-a", "mover-b"].map(Forkling::new);
        s3.connect(&mut first);
        s3.connect(&mut second);
        first.serve(&[]);
        first.ok(&["create", "-t", "base", "--name", "work"]);
        let before =
            first.ok(&["eval", "work", "import os; x = 41; open('note', 'w').write('kept'); os.getpid()"]);
        first.ok(&["pause", "work"]);
        drop(first);

        let client = second.serve(&[]);
        assert_eq!(
            second.ok(&["eval", "work", "os.getpid(), x + 1, open('note').read()"]),
            format!("({before}, 42, 'kept')")
        );
        assert!(client.inspect("work").unwrap().worker.unwrap().lazy);
        assert_eq!(second.ok(&["exec", "work", "--", "git", "--version"]).split(' ').next(), Some("git"));
    }
}
