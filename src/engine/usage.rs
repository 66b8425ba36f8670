//! What a job has used, from its cgroup and from its init.
//!
//! The cgroup misses nothing, but includes sortie's own set-up, and its memory includes whatever
//! page cache the job happened to be the first to read. The init knows exactly what the processes
//! have used that were waited for.

use std::time::Duration;

use crate::{lifecycle::Measured, spawn::InitUsage};

/// More than setting a container up and tearing it down take, beside what its init reports of itself.
const OVERHEAD: Duration = Duration::from_millis(4);

/// `measured` has the cgroup's figures.
pub fn refine(measured: &mut Measured, init: InitUsage) {
    let waited_for = init.user + init.system;
    let in_cgroup = measured.cpu.unwrap_or_default().saturating_sub(init.own);
    // The rest is that of a pod's children, of an exec, or of processes that nobody waited for.
    let cpu = if in_cgroup > waited_for + OVERHEAD {
        in_cgroup
    } else {
        waited_for
    };
    let system = match waited_for.is_zero() {
        true => Duration::ZERO,
        false => init
            .system
            .mul_f64(cpu.div_duration_f64(waited_for))
            .min(cpu),
    };
    (measured.cpu, measured.cpu_system) = (Some(cpu), Some(system));
    measured.peak_rss_bytes = Some(init.peak_rss_bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refined(cgroup_ms: Option<u64>) -> [u128; 2] {
        let [own, user, system] = [2, 30, 10].map(Duration::from_millis);
        let mut measured = Measured {
            cpu: cgroup_ms.map(Duration::from_millis),
            ..Measured::default()
        };
        refine(
            &mut measured,
            InitUsage {
                own,
                user,
                system,
                peak_rss_bytes: 1,
            },
        );
        [measured.cpu, measured.cpu_system].map(|time| time.unwrap().as_millis())
    }

    #[test]
    fn the_set_up_is_left_out_and_nothing_else() {
        assert_eq!(refined(None), [40, 10]);
        assert_eq!(refined(Some(43)), [40, 10]);
        assert_eq!(refined(Some(402)), [400, 100]);
    }
}
