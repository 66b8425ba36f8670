//! `sortie doctor`: what this host supports, how many more containers fit, and what has leaked.

mod checks;
mod leaks;
mod room;

use std::process::ExitCode;

use clap::Args;
use serde::Serialize;

use super::{Global, Result, print};
use crate::{cgroup::Parent, engine, ring, spec::text::printable};
use checks::{Check, Level};
use leaks::Leak;
use room::Ceiling;

#[derive(Args)]
#[command(after_help = "\
The exit code is 1 if a check failed or a leak is left, and else 0.

Examples:
  sortie doctor
  sortie doctor --repair
  sortie doctor --json | jq '.ceilings[0]'")]
pub struct Doctor {
    /// Remove what has leaked, and nothing else
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    settings: engine::Settings,
}

#[derive(Default, Serialize)]
struct Findings {
    checks: Vec<Check>,
    /// The one that is reached first comes first.
    ceilings: Vec<Ceiling>,
    leaks: Vec<Leak>,
}

impl Doctor {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let mut findings = Findings::default();
        findings.checks.push(checks::kernel());
        let ring = ring::block_on(self.examine(global, &mut findings));
        findings.checks.insert(1, checks::io_uring(ring));
        match global.json {
            true => print::pretty_json(&findings)?,
            false => findings.print()?,
        }
        let failed = findings
            .checks
            .iter()
            .any(|check| check.level == Level::Failed);
        let leaking = findings.leaks.iter().any(|leak| !leak.repaired);
        Ok(ExitCode::from(u8::from(failed || leaking)))
    }

    async fn examine(&self, global: &Global, findings: &mut Findings) {
        let directory = global.directory();
        let cgroups = Parent::discover(self.settings.cgroup_parent.as_deref()).await;
        findings.checks.extend([
            checks::directory(&directory),
            checks::cgroups(&cgroups),
            checks::user_namespaces(),
        ]);
        findings.ceilings = room::ceilings(cgroups.as_ref().ok()).await;
        let Ok(cgroups) = cgroups else { return };
        if let Ok(directory) = directory {
            findings
                .checks
                .push(checks::bridge(&directory, &self.settings.network));
            findings.checks.extend(checks::records(&directory));
            findings.leaks = leaks::find(&directory, &cgroups);
            if self.repair {
                leaks::repair(&mut findings.leaks, &directory, &cgroups).await;
            }
            let launch = checks::launch(directory, self.settings.clone(), cgroups.clone());
            findings.checks.push(launch.await);
        }
        cgroups.leave().await;
    }
}

impl Findings {
    fn print(&self) -> Result {
        let check = |check: &Check| {
            [
                check.name.into(),
                check.level.to_string(),
                check.message.clone(),
            ]
        };
        print::table(["CHECK", "RESULT", ""], self.checks.iter().map(check))?;
        if let Some(Ceiling { room, name, .. }) = self.ceilings.first() {
            print::line(format_args!(
                "\nAbout {room} more small containers fit; then {name} runs out.\n"
            ))?;
            let ceiling = |ceiling: &Ceiling| {
                [
                    ceiling.name.clone(),
                    ceiling.room.to_string(),
                    ceiling.remedy.into(),
                ]
            };
            print::table(
                ["CEILING", "ROOM", "FOR MORE"],
                self.ceilings.iter().map(ceiling),
            )?;
        }
        print::line(
            match self
                .leaks
                .iter()
                .all(|leak| leak.repaired || leak.error.is_some())
            {
                _ if self.leaks.is_empty() => "\nNothing has leaked.",
                true => "\nThese had leaked:",
                false => "\nThese have leaked; sortie doctor --repair removes them:",
            },
        )?;
        self.leaks.iter().try_for_each(|leak| {
            let end = match &leak.error {
                Some(error) => format!(" (still there: {error})"),
                None if leak.repaired => " (removed)".into(),
                None => String::new(),
            };
            print::line(printable(&format!(
                "  {} {}{end}",
                leak.kind,
                leak.path.display()
            )))
        })
    }
}

/// A small file of the kernel's, without its line feed.
fn kernel_file(path: &str) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

fn sysctl(name: &str) -> Option<u64> {
    kernel_file(&format!("/proc/sys/{}", name.replace('.', "/")))?
        .parse()
        .ok()
}
