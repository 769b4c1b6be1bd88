//! The Python package and the web page, as far as they need no Linux.

use crate::common::{Forkling, python};

#[test]
fn the_package_and_the_page_work() {
    python::test(&Forkling::for_probes("python"), "probe");
}
