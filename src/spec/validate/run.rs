//! Checks of a run and its pipes.

use std::collections::BTreeSet;

use super::values::*;
use crate::spec::{Pipe, Run, Spec, SpecError};

const MAX_NAME_BYTES: usize = 128;

impl Spec {
    pub(in crate::spec) fn validate_for_run(&self) -> Checked {
        for (field, is_set) in [
            ("keep", self.keep),
            ("log_rotate", self.log_rotate.is_some()),
            ("log_times", self.log_times),
            ("open_stdin", self.open_stdin.is_some()),
            ("network", self.network.container().is_some()),
            ("parent", self.parent.is_some()),
            ("pod", self.pod),
        ] {
            require(
                !is_set,
                field,
                "a run is on no record; launch it with POST /v1/containers",
            )?;
        }
        self.require_no_policy()?;
        let reason = format_args!(
            "an answer holds {} at most; write to a file, and collect it as a blob",
            Run::MAX_OUTPUT
        );
        require(
            self.limits
                .output
                .is_none_or(|limit| limit <= Run::MAX_OUTPUT),
            "limits.output",
            reason,
        )?;
        self.check_all()
    }
}

impl Run {
    pub(in crate::spec) fn validate(&self) -> Checked {
        require(
            !self.containers.is_empty(),
            "containers",
            "there is nothing to run",
        )?;
        count("containers", self.containers.len(), Self::MAX_CONTAINERS)?;
        for (given, spec) in &self.containers {
            name("containers", given, MAX_NAME_BYTES)?;
            spec.validate_for_run()
                .map_err(|error| SpecError::at("", &format!("containers.{given}.{error}")))?;
        }
        let mut ends = BTreeSet::new();
        each("pipes", &self.pipes, |Pipe { from, to }| {
            for (field, name) in [("pipes.from", from), ("pipes.to", to)] {
                let spec = self.containers.get(name);
                require(
                    spec.is_some(),
                    field,
                    format_args!("{name:?} is not one of the containers"),
                )?;
                require(
                    ends.insert((field, name)),
                    field,
                    format_args!("{name:?} is given twice"),
                )?;
                require(
                    spec.is_none_or(|it| !it.tty),
                    field,
                    format_args!("{name:?} has a terminal"),
                )?;
            }
            require(
                from != to,
                "pipes.to",
                format_args!("it leads from {to:?} to itself"),
            )?;
            require(
                self.containers[to].stdin.is_none(),
                "pipes.to",
                format_args!("{to:?} has a stdin of its own"),
            )
        })
    }
}
