//! A case: one point of a sweep, which says who launches what, and how hard.

use std::{fmt, path::PathBuf, str::FromStr};

use clap::ValueEnum;

use crate::work::Work;

#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    pub via: Via,
    /// One kind, except where a scenario mixes them.
    pub jobs: Vec<Job>,
    /// What a churn's containers do. The other scenarios have commands of their own.
    pub work: Work,
    pub concurrency: u32,
    pub rate: Option<f64>,
    /// Whether the launcher was told to reuse no kernel object.
    pub no_recycle: bool,
}

impl Case {
    pub fn job_names(&self) -> String {
        let names: Vec<_> = self.jobs.iter().map(Job::to_string).collect();
        names.join("+")
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.via, self.job_names())?;
        if self.work != Work::True {
            write!(f, "+{}", self.work)?;
        }
        write!(f, " c={}", self.concurrency)?;
        if let Some(rate) = self.rate {
            write!(f, " r={rate}")?;
        }
        if self.no_recycle {
            f.write_str(" no-recycle")?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Via {
    Server,
    /// The server, through Docker's API.
    Docker,
    /// Podman's service on crun, through the same.
    Podman,
    Batch,
    /// `sortie run`, a process for each container.
    Run,
    Floor,
    /// A program with runc's command line, by name or path.
    Runtime(PathBuf),
}

impl Via {
    pub fn is_sortie(&self) -> bool {
        matches!(self, Self::Server | Self::Docker | Self::Batch | Self::Run)
    }
}

impl FromStr for Via {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text.trim() {
            "" => return Err("give server, docker, podman, batch, run, floor or an OCI runtime"),
            "server" => Self::Server,
            "docker" => Self::Docker,
            "podman" => Self::Podman,
            "batch" => Self::Batch,
            "run" => Self::Run,
            "floor" => Self::Floor,
            program => Self::Runtime(program.into()),
        })
    }
}

impl fmt::Display for Via {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Server => f.write_str("server"),
            Self::Docker => f.write_str("docker"),
            Self::Podman => f.write_str("podman"),
            Self::Batch => f.write_str("batch"),
            Self::Run => f.write_str("run"),
            Self::Floor => f.write_str("floor"),
            Self::Runtime(program) => program.display().fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Root {
    Bundle,
    Host,
    Rootfs,
    Image,
    /// The image, on the default bridge network.
    Bridged,
    /// Many images in turn, with another command, environment and memory limit in each launch.
    Images,
}

impl Root {
    /// How many images it needs in the store.
    pub fn images(self) -> u64 {
        match self {
            Self::Bundle | Self::Host | Self::Rootfs => 0,
            Self::Image | Self::Bridged => 1,
            Self::Images => 20,
        }
    }
}

/// A kind of container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Job {
    pub root: Root,
    pub seccomp: bool,
}

impl Job {
    /// With a seccomp profile where sortie applies one unasked, which is everywhere but in a bundle.
    pub fn usual(root: Root) -> Self {
        let seccomp = root != Root::Bundle;
        Self { root, seccomp }
    }
}

impl FromStr for Job {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HINT: &str = "give bundle, host, rootfs, image, bridged or images, optionally followed by :seccomp or :unconfined";
        let (root, profile) = text.trim().split_once(':').unwrap_or((text.trim(), ""));
        let usual = Self::usual(Root::from_str(root, true).map_err(|_| HINT)?);
        let seccomp = match profile {
            "" => usual.seccomp,
            "seccomp" => true,
            "unconfined" => false,
            _ => return Err(HINT),
        };
        Ok(Self { seccomp, ..usual })
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&name_of(&self.root))?;
        match self.seccomp {
            _ if *self == Self::usual(self.root) => Ok(()),
            true => f.write_str(":seccomp"),
            false => f.write_str(":unconfined"),
        }
    }
}

/// A launcher with the one job that it runs.
#[derive(Clone, Debug)]
pub struct Pair {
    pub via: Via,
    pub job: Job,
    /// Takes the place of `--work`.
    pub work: Option<Work>,
}

impl FromStr for Pair {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HINT: &str = "give VIA=JOB or VIA=JOB+WORK, such as batch=image+creates";
        let (via, launched) = text.rsplit_once('=').ok_or(HINT)?;
        let (job, work) = match launched.split_once('+') {
            Some((job, work)) => (job, Some(work.parse()?)),
            None => (launched, None),
        };
        Ok(Self {
            via: via.parse()?,
            job: job.parse()?,
            work,
        })
    }
}

/// A value as it is spelled on the command line.
pub fn name_of(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value();
    value.map_or_else(String::new, |value| value.get_name().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_printed_as_it_is_read() {
        for text in ["bundle", "bundle:seccomp", "image", "rootfs:unconfined"] {
            assert_eq!(text.parse::<Job>().unwrap().to_string(), text);
        }
        assert_eq!("host:seccomp".parse(), Ok(Job::usual(Root::Host)));
        assert!("host:off".parse::<Job>().is_err());
    }
}
