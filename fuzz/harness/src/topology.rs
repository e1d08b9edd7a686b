//! A topology file that is accepted can be drawn, and reads back from how it is written.

use coreloom_host::drawing::topology_svg;
use coreloom_topology::Topology;

use crate::Target;
use crate::config::assert_is_markup;

pub const TARGET: Target = Target {
    check,
    seeds: || {
        let machines = ["meteor-lake-u", "container-quota", "rk3588", "xeon-6230"];
        let text = |name| Topology::built_in(name).unwrap().to_ron().into();
        machines.map(text).into()
    },
};

fn check(input: &[u8]) -> bool {
    let Ok(topology) = Topology::from_ron(&String::from_utf8_lossy(input)) else {
        return false;
    };
    assert_reads_back(&topology);
    // A picture of thousands of CPUs takes seconds under the fuzzer.
    if topology.online().len() <= 128 {
        assert_is_markup(&topology_svg(&topology));
    }
    true
}

pub(crate) fn assert_reads_back(topology: &Topology) {
    let text = topology.to_ron();
    let again = Topology::from_ron(&text).unwrap_or_else(|error| panic!("{error}\n{text}"));
    assert_eq!(again.machine(), topology.machine());
    assert_eq!(again.to_ron(), text);
}
