//! The command line with each scenario's defaults filled in, and the cases that it asks for.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use crate::{
    case::{Case, Job, Pair, Root, Via, name_of},
    options::{Common, Faulty, Invocation, MAX_COUNT},
    scenario::{Fault, Scenario},
    work::Work,
};

const MAX_SCALE: u64 = 1000;
const PEERS: [&str; 3] = ["sortie-oci", "crun", "runc"];

/// Who launches what: a case without its load.
struct Subject {
    via: Via,
    jobs: Vec<Job>,
    work: Work,
}

pub struct Settings {
    pub scenario: Scenario,
    pub common: Common,
    pub cases: Vec<Case>,
    pub count: u64,
    pub time: Option<Duration>,
    pub rounds: u32,
    /// What `--work` lists, which may be nothing.
    works: Vec<Work>,
    pub output_mib: u64,
    /// How often `scale` times each call.
    pub calls: u64,
    pub followers: usize,
    pub faults: Vec<Fault>,
    pub fault_count: u64,
    pub only_work: bool,
    pub seed: u64,
    pub sortie: PathBuf,
}

impl Settings {
    pub fn new(invocation: Invocation) -> Result<Self> {
        let plain = |scenario, common| Self::with_defaults(scenario, common, Vec::new());
        let mut settings = match invocation {
            Invocation::Churn(it) => Self::with_defaults(Scenario::Churn, it.common, it.work)?,
            Invocation::Compare(it) => Self::with_defaults(Scenario::Compare, it.common, it.work)?,
            Invocation::Burst(it) => Self::with_defaults(Scenario::Burst, it.common, it.work)?,
            Invocation::Call(common) => plain(Scenario::Call, common)?,
            Invocation::Blob(common) => plain(Scenario::Blob, common)?,
            Invocation::Commit(common) => plain(Scenario::Commit, common)?,
            Invocation::Build(common) => plain(Scenario::Build, common)?,
            Invocation::Pull(common) => plain(Scenario::Pull, common)?,
            Invocation::Exec(common) => plain(Scenario::Exec, common)?,
            Invocation::Density(common) => plain(Scenario::Density, common)?,
            Invocation::Kill(common) => plain(Scenario::Kill, common)?,
            Invocation::Oom(common) => plain(Scenario::Oom, common)?,
            Invocation::Output { mib, common } => Self {
                output_mib: mib,
                ..plain(Scenario::Output, common)?
            },
            Invocation::Scale {
                calls,
                followers,
                common,
            } => Self {
                calls,
                followers: followers.into(),
                ..plain(Scenario::Scale, common)?
            },
            Invocation::Crash(it) => Self::with_faults(Scenario::Crash, it)?,
            Invocation::Storm(it) => Self::with_faults(Scenario::Storm, it)?,
            Invocation::Soak(it) => Self::with_faults(Scenario::Soak, it)?,
        };
        settings.cases = settings.sweep();
        for case in &settings.cases {
            settings.check(case)?;
        }
        Ok(settings)
    }

    fn with_defaults(scenario: Scenario, common: Common, works: Vec<Work>) -> Result<Self> {
        let (count, time) = match (common.count, common.time, scenario) {
            (count, Some(_), Scenario::Density) => (count.unwrap_or(5000), common.time),
            (count, time, Scenario::Scale) => (count.unwrap_or(100), time),
            (count, _, Scenario::Kill) => (count.unwrap_or(2000), None),
            (count, _, Scenario::Pull) => (count.unwrap_or(14_000), None),
            (None, None, Scenario::Blob) => (200, None),
            (None, None, Scenario::Churn | Scenario::Call | Scenario::Exec) => {
                (MAX_COUNT, Some(Duration::from_secs(10)))
            }
            (None, None, Scenario::Compare) => (MAX_COUNT, Some(Duration::from_secs(3))),
            (None, None, Scenario::Burst | Scenario::Oom | Scenario::Output) => (1000, None),
            (None, None, _) => (5000, None),
            (count, time, _) => (count.unwrap_or(MAX_COUNT), time),
        };
        let sortie = match &common.sortie {
            Some(path) => std::path::absolute(path)?,
            None => env::current_exe()?.with_file_name("sortie"),
        };
        let usual_rounds = if scenario == Scenario::Compare { 3 } else { 1 };
        Ok(Self {
            scenario,
            cases: Vec::new(),
            count,
            time,
            rounds: common.rounds.unwrap_or(usual_rounds),
            works,
            output_mib: 0,
            calls: 0,
            followers: 0,
            faults: Vec::new(),
            fault_count: 0,
            only_work: false,
            seed: 0,
            sortie,
            common,
        })
    }

    fn with_faults(scenario: Scenario, options: Faulty) -> Result<Self> {
        let base = Self::with_defaults(scenario, options.common, Vec::new())?;
        let (usual, spacing) = match scenario {
            Scenario::Crash => (&[Fault::Front][..], 50),
            Scenario::Storm => (
                &[Fault::Front, Fault::Engine, Fault::All, Fault::Stop][..],
                200,
            ),
            _ => (Fault::value_variants(), 200),
        };
        let usual_count = match base.time {
            Some(time) => time.as_secs().div_ceil(2).min(base.count.div_ceil(spacing)),
            None => base.count.div_ceil(spacing),
        };
        Ok(Self {
            faults: or(&options.faults, usual),
            fault_count: options.fault_count.unwrap_or(usual_count),
            only_work: options.only_work,
            seed: options.seed,
            ..base
        })
    }

    fn sweep(&self) -> Vec<Case> {
        let usual_concurrency = match self.scenario {
            Scenario::Burst => 1000,
            Scenario::Output
            | Scenario::Blob
            | Scenario::Commit
            | Scenario::Build
            | Scenario::Pull => 1,
            _ => 16,
        };
        let rates: Vec<_> = self.common.rate.iter().copied().map(Some).collect();
        let subjects = self.subjects();
        let mut cases = Vec::new();
        for concurrency in or(&self.common.concurrency, &[usual_concurrency]) {
            for rate in or(&rates, &[None]) {
                for Subject { via, jobs, work } in &subjects {
                    let recycles = !matches!(via, Via::Runtime(_) | Via::Podman);
                    let case = Case {
                        via: via.clone(),
                        jobs: jobs.clone(),
                        work: *work,
                        concurrency,
                        rate,
                        no_recycle: self.common.no_recycle && recycles,
                    };
                    if !cases.contains(&case) {
                        cases.push(case);
                    }
                }
            }
        }
        cases
    }

    fn subjects(&self) -> Vec<Subject> {
        let mut subjects = Vec::new();
        for (via, jobs, own_work) in self.combinations() {
            let jobs: Vec<_> = jobs.into_iter().map(|job| nearest(job, &via)).collect();
            let works = match own_work {
                Some(work) => vec![work],
                None => self.works_for(&via, jobs[0].root),
            };
            subjects.extend(works.into_iter().map(|work| Subject {
                via: via.clone(),
                jobs: jobs.clone(),
                work,
            }));
        }
        subjects
    }

    /// An OCI runtime is the measure of the jobs that work, and runs `true` beside them.
    fn works_for(&self, via: &Via, root: Root) -> Vec<Work> {
        let writes = self.scenario.is_churn() && root != Root::Bundle;
        let usual = if writes { Work::Creates } else { Work::True };
        let as_run = |work: Work| match via {
            Via::Runtime(_) if work.prints_one_line() => Work::True,
            _ => work,
        };
        or(&self.works, &[usual]).into_iter().map(as_run).collect()
    }

    /// Each launcher with its jobs, and with the work that `--pair` gives it.
    fn combinations(&self) -> Vec<(Via, Vec<Job>, Option<Work>)> {
        if !self.common.pair.is_empty() {
            let given = self.common.pair.iter().cloned();
            return given
                .map(|Pair { via, job, work }| (via, vec![job], work))
                .collect();
        }
        let vias = match self.common.via.as_slice() {
            [] => self.usual_launchers(),
            given => given.to_vec(),
        };
        let with_each = |jobs: Vec<Job>| {
            vias.iter()
                .map(move |via| (via.clone(), jobs.clone(), None))
        };
        self.job_sets().into_iter().flat_map(with_each).collect()
    }

    fn usual_launchers(&self) -> Vec<Via> {
        let mut vias = vec![if self.scenario == Scenario::Exec {
            Via::Docker
        } else {
            Via::Server
        }];
        if self.scenario == Scenario::Compare {
            vias.push(Via::Batch);
            for peer in PEERS {
                match self.find_runtime(Path::new(peer)) {
                    Ok(_) => vias.push(Via::Runtime(peer.into())),
                    Err(_) => eprintln!("loadgen: leaving out {peer}, which is not on PATH"),
                }
            }
            let echoes = self.works.iter().any(|work| work.is_echo());
            if !echoes && self.common.bundle.is_none() {
                vias.push(Via::Floor);
            }
        }
        vias
    }

    fn job_sets(&self) -> Vec<Vec<Job>> {
        let usual: &[Root] = match self.scenario {
            _ if self.common.bundle.is_some() => &[Root::Bundle],
            Scenario::Churn | Scenario::Compare | Scenario::Burst => &[Root::Image],
            Scenario::Soak => &[Root::Host, Root::Rootfs, Root::Image],
            Scenario::Scale
            | Scenario::Kill
            | Scenario::Call
            | Scenario::Blob
            | Scenario::Commit
            | Scenario::Build
            | Scenario::Pull
            | Scenario::Exec => &[Root::Image],
            _ => &[Root::Rootfs],
        };
        let usual: Vec<_> = usual.iter().copied().map(Job::usual).collect();
        let jobs = or(&self.common.job, &usual);
        if self.scenario.injects_faults() {
            return vec![jobs];
        }
        jobs.into_iter().map(|job| vec![job]).collect()
    }

    fn check(&self, case: &Case) -> Result<()> {
        let name = name_of(&self.scenario);
        let open_to_all = self.scenario.is_churn();
        let bundled = case.jobs.iter().any(|job| job.root == Root::Bundle);
        check_work(case, self.scenario)?;
        match &case.via {
            Via::Docker | Via::Podman if open_to_all || self.scenario == Scenario::Exec => {
                ensure!(
                    !case.work.is_echo(),
                    "{} runs only --work true, prints, creates or changes",
                    case.via
                );
            }
            via if self.scenario == Scenario::Exec => {
                bail!("{name} cannot run via {via}: use --via docker or podman")
            }
            Via::Server => {}
            Via::Batch if open_to_all || self.scenario == Scenario::Oom => {}
            Via::Run if open_to_all => {}
            Via::Floor if self.scenario == Scenario::Kill => {}
            Via::Runtime(program) if self.scenario == Scenario::Call => {
                return self.find_runtime(program).map(drop);
            }
            via if !open_to_all => bail!("{name} cannot run via {via}: use --via server"),
            Via::Runtime(program) => drop(self.find_runtime(program)?),
            _ => ensure!(
                !case.work.is_echo() && self.common.bundle.is_none(),
                "the floor runs only the built-in root with --work true, prints, creates or changes"
            ),
        }
        ensure!(
            !case.via.is_sortie() || self.sortie.is_file(),
            "there is no {}: build the workspace, or give --sortie",
            self.sortie.display()
        );
        ensure!(
            !bundled || open_to_all || matches!(self.scenario, Scenario::Density | Scenario::Kill),
            "{name} sets limits that a bundle does not take: use --job host, rootfs or image"
        );
        if self.common.bundle.is_some() {
            let as_it_is = case.jobs == [Job::usual(Root::Bundle)] && case.work == Work::True;
            ensure!(
                open_to_all && as_it_is,
                "--bundle runs as it is: use churn, compare or burst, without --job and --work"
            );
        }
        ensure!(
            self.common.server.is_none() || !self.scenario.kills_the_server(),
            "{name} kills its server, so it starts its own: leave out --server"
        );
        if self.scenario == Scenario::Scale {
            ensure!(
                self.common.server.is_none(),
                "{name} fills servers of its own: leave out --server"
            );
            ensure!(
                case.jobs == [Job::usual(Root::Image)],
                "{name} runs images: leave out --job"
            );
            ensure!(
                self.count <= MAX_SCALE,
                "{name} starts eleven times -n containers: give at most {MAX_SCALE}"
            );
        }
        ensure!(
            self.scenario != Scenario::Burst || case.rate.is_none(),
            "a burst is due all at once: leave out --rate, or use churn"
        );
        Ok(())
    }

    /// Looks for a bare name beside sortie, and then on `PATH`.
    pub fn find_runtime(&self, program: &Path) -> Result<PathBuf> {
        let found = if program.components().count() > 1 {
            fs::canonicalize(program).ok()
        } else {
            let path = env::var_os("PATH").unwrap_or_default();
            let beside = self.sortie.with_file_name(program);
            let elsewhere = env::split_paths(&path).map(|dir| dir.join(program));
            [beside]
                .into_iter()
                .chain(elsewhere)
                .find(|it| it.is_file())
        };
        found.with_context(|| {
            let program = program.display();
            format!(
                "cannot find {program}: --via takes server, docker, podman, batch, run, floor or an OCI runtime"
            )
        })
    }
}

fn check_work(case: &Case, scenario: Scenario) -> Result<()> {
    let work = case.work;
    ensure!(
        scenario.is_churn() || work == Work::True,
        "{} has commands of its own: leave out +{work}",
        name_of(&scenario)
    );
    for job in &case.jobs {
        ensure!(
            work.is_possible_in(job.root),
            "the root of {job} is read-only, so it cannot run {work}: use --job rootfs or image"
        );
    }
    Ok(())
}

fn or<T: Clone>(given: &[T], usual: &[T]) -> Vec<T> {
    if given.is_empty() { usual } else { given }.to_vec()
}

/// The peers know only bundles, and stand beside any other job with the plain one. The floor knows
/// the plain bundle and the default container, and Docker's API only an image.
fn nearest(job: Job, via: &Via) -> Job {
    match via {
        Via::Server | Via::Batch | Via::Run => job,
        Via::Docker | Via::Podman if matches!(job.root, Root::Image | Root::Bridged) => job,
        Via::Docker | Via::Podman => Job::usual(Root::Image),
        Via::Floor if job.root != Root::Bundle => Job::usual(Root::Image),
        Via::Runtime(_) if job.root == Root::Bundle => job,
        _ => Job::usual(Root::Bundle),
    }
}
