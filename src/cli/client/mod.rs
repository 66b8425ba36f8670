//! The commands that talk to the server.

pub mod attach;
mod events;
pub mod http;
pub mod live;

use std::process::ExitCode;

use clap::Subcommand;
use futures_util::future::join_all;
use hyper::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use self::http::{Retry, Server, Trouble};
use super::{
    Error, Global, Result,
    error::warn,
    flags::{LimitFlags, SpecFlags},
    outcome::{OWN_FAILURE, conclude},
    print,
};
use crate::{
    service::{ApiError, Code},
    spec::{Id, Outcome, Signal, Span, State, Stats, Status, Stopper, Timestamp, Update},
};

#[derive(Subcommand)]
pub enum Command {
    /// Hand a container to the server, and print its id once it has started
    #[command(after_help = "Examples:\n  sortie launch -m 64m sleep 60\n  \
        sortie launch --id job-7 --image alpine sh -c 'echo hello'")]
    Launch(Box<SpecFlags>),
    /// As launch, but the container waits with all but its process until `sortie start`
    #[command(after_help = "Examples:\n  sortie create --id job-7 --image alpine echo hello")]
    Create(Box<SpecFlags>),
    /// Start containers that were created, or that last across starts and have ended
    #[command(after_help = "Examples:\n  sortie start job-7")]
    Start {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<Id>,
    },

    /// Wait for a container to finish, and exit as it did; a pod, as its essential child did
    #[command(after_help = "Examples:\n  sortie wait job-7\n  sortie wait --json job-7")]
    Wait { id: Id },

    /// Signal containers, kill them after their grace, and wait for their end
    #[command(after_help = "Examples:\n  sortie stop job-7\n  sortie stop -t 1 -s INT job-7 job-8")]
    Stop(Stopping),

    /// Stop containers if they run, and start them again
    #[command(after_help = "Examples:\n  sortie restart web\n  sortie restart -t 1 web db")]
    Restart(Stopping),

    /// Send containers a signal
    #[command(after_help = "Examples:\n  sortie kill job-7\n  sortie kill -s HUP job-7")]
    Kill {
        /// By name or number
        #[arg(short, long, default_value_t = Signal::KILL)]
        signal: Signal,
        #[arg(required = true, value_name = "ID")]
        ids: Vec<Id>,
    },

    /// Change the limits or ports of live containers
    #[command(after_help = "Examples:\n  sortie update -m 1g --cpus 2 job-7")]
    Update {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<Id>,
        #[command(flatten)]
        limits: Box<LimitFlags>,
    },

    /// Show what live containers use now
    #[command(after_help = "Examples:\n  sortie stats job-7 job-8\n  sortie stats --json job-7")]
    Stats {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<Id>,
    },

    /// Freeze all processes of containers
    #[command(after_help = "Examples:\n  sortie pause job-7")]
    Pause {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<Id>,
    },

    /// Let paused containers go on
    #[command(alias = "unpause", after_help = "Examples:\n  sortie resume job-7")]
    Resume {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<Id>,
    },

    /// Print the changes of the server's containers as they happen
    #[command(after_help = "Examples:\n  sortie events\n  \
        sortie events --json --since oldest --no-follow")]
    Events(events::Events),

    /// Stop every container, and end the engines and the server
    #[command(after_help = "Examples:\n  sortie shutdown\n  sortie shutdown -t 0")]
    Shutdown {
        /// How long to wait before the kill [default: each container's stop grace]
        #[arg(short = 't', long, value_name = "TIME")]
        grace: Option<Span>,
    },
}

#[derive(clap::Args)]
pub struct Stopping {
    /// What to send first [default: the container's stop signal]
    #[arg(short, long)]
    signal: Option<Signal>,
    /// How long to wait before the kill [default: the container's stop grace]
    #[arg(short = 't', long, aliases = ["timeout", "time"], value_name = "TIME")]
    grace: Option<Span>,
    #[arg(required = true, value_name = "ID")]
    ids: Vec<Id>,
}

/// A client needs no ring, so it also works where io_uring is refused.
pub fn block_on<T>(job: impl Future<Output = Result<T>>) -> Result<T> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build();
    (runtime.map_err(|error| Error::io("cannot start", error))?).block_on(job)
}

impl Command {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        if matches!(self, Self::Shutdown { .. })
            && super::network::dismantle_without_server(global)?
        {
            if global.json {
                print::json(&json!({"left": []}))?;
            }
            return Ok(ExitCode::SUCCESS);
        }
        let client = Client {
            server: Server::new(global.path()?),
            json: global.json,
        };
        block_on(client.run(self))
    }
}

struct Client {
    server: Server,
    json: bool,
}

/// Bounds the connections of a command with many ids.
const AT_ONCE: usize = 256;

impl Client {
    async fn run(&self, command: Command) -> Result<ExitCode> {
        let post = async |ids: &[Id], route: &str, body: Value| {
            self.act(ids, Method::POST, route, body).await
        };
        match command {
            Command::Launch(flags) => self.launch(*flags, State::Running).await,
            Command::Create(flags) => self.launch(*flags, State::Created).await,
            Command::Start { ids } => self.start(&ids, "start", Value::Null).await,
            Command::Restart(Stopping { signal, grace, ids }) => {
                self.start(&ids, "restart", json!({"signal": signal, "grace": grace}))
                    .await
            }
            Command::Wait { id } => self.wait(&id).await,
            Command::Stop(Stopping { signal, grace, ids }) => {
                let body = json!({"signal": signal, "grace": grace});
                post(&ids, "/stop?wait=finished", body).await
            }
            Command::Kill { signal, ids } => post(&ids, "/kill", json!({"signal": signal})).await,
            Command::Pause { ids } => post(&ids, "/pause", json!({})).await,
            Command::Resume { ids } => post(&ids, "/resume", json!({})).await,
            Command::Update { ids, limits } => {
                let update = limits.into_update()?;
                if update == Update::default() {
                    return Err("there is nothing to change: give a limit such as -m 1g".into());
                }
                let body = serde_json::to_value(update).map_err(|error| error.to_string())?;
                self.act(&ids, Method::PATCH, "", body).await
            }
            Command::Stats { ids } => self.stats(&ids).await,
            Command::Events(events) => events.run(&self.server, self.json).await,
            Command::Shutdown { grace } => self.shutdown(grace).await,
        }
    }

    fn show(&self, status: &Status) -> Result {
        match self.json {
            true => print::json(&status.redacted()),
            false => match &status.name {
                Some(name) => print::line(name),
                None => print::line(&status.id),
            },
        }
    }

    async fn start(&self, ids: &[Id], route: &str, body: Value) -> Result<ExitCode> {
        let start = async |id: &Id| {
            let path = format!("/v1/containers/{id}/{route}?wait=running");
            match route {
                // A repeat would stop the container once more.
                "restart" => self.server.ask(Method::POST, &path, &body).await,
                _ => self.server.insist(Method::POST, &path, &body).await,
            }
        };
        let mut failure = None;
        let code = each(ids, start, |_, status: Status| {
            let code = self.report_launch(&status, State::Running)?;
            failure = failure.or((code != ExitCode::SUCCESS).then_some(code));
            Ok(())
        });
        let code = code.await?;
        Ok(failure.unwrap_or(code))
    }

    /// `goal` is `running` or `created`.
    async fn launch(&self, flags: SpecFlags, goal: State) -> Result<ExitCode> {
        let mut spec = flags.into_spec()?;
        // With the id chosen here, a repeat cannot start a second container.
        let id = spec.id.get_or_insert_with(Id::generate);
        let hold = if goal == State::Created {
            "&start=false"
        } else {
            ""
        };
        let path = format!("/v1/containers/{id}?wait={goal}{hold}");
        let (began, mut retry, mut is_repeat) = (Timestamp::now(), Retry::default(), false);
        let (code, status): (_, Status) = loop {
            match self.server.exchange(Method::PUT, &path, &spec).await {
                Ok(answer) => break answer,
                Err(trouble) => retry.after(&self.server, trouble).await?,
            }
            is_repeat = true;
        };
        if code != StatusCode::CREATED && !(is_repeat && status.is_queued_since(began)) {
            let (id, state) = (&status.id, status.state);
            return Err(format!(
                "{id} was launched before and is {state}, so nothing was started; \
                 remove it with sortie rm, or choose another id"
            )
            .into());
        }
        self.report_launch(&status, goal)
    }

    fn report_launch(&self, status: &Status, goal: State) -> Result<ExitCode> {
        let failed = status.outcome == Some(Outcome::StartFailed);
        if self.json || !failed {
            self.show(status)?;
        }
        match status.outcome {
            Some(Outcome::StartFailed) => Ok(conclude(status)),
            Some(outcome) if !status.times.contains_key(&goal) => {
                Err(format!("{}: {outcome} before it had started", status.id).into())
            }
            _ => Ok(ExitCode::SUCCESS),
        }
    }

    /// A pod has no command, and ends as the essential child did that ended it.
    async fn wait(&self, id: &Id) -> Result<ExitCode> {
        let wait = async |id: &Id| self.server.get(&format!("/v1/containers/{id}/wait")).await;
        let mut status: Status = wait(id).await?;
        if self.json {
            print::json(&status.redacted())?;
        }
        while status.spec.pod
            && status.error.is_none()
            && let Some(Stopper::Child(child)) = status.stopper()
        {
            let is_its_child = |it: &Status| {
                let queued = |it: &Status| it.times.get(&State::Queued).copied();
                it.spec.parent.as_ref() == Some(&status.id) && queued(it) >= queued(&status)
            };
            status = match wait(&child).await {
                Ok(found) if is_its_child(&found) => found,
                Ok(_)
                | Err(Trouble::Refused(ApiError {
                    code: Code::NotFound,
                    ..
                })) => {
                    let pod = &status.id;
                    return Err(format!("{pod} ended with {child}, whose record is gone").into());
                }
                Err(trouble) => return Err(trouble.into()),
            };
        }
        Ok(conclude(&status))
    }

    /// Does the same to each container. A failure is reported and does not stop the others.
    async fn act(&self, ids: &[Id], method: Method, route: &str, body: Value) -> Result<ExitCode> {
        let act = async |id: &Id| {
            let (path, method) = (format!("/v1/containers/{id}{route}"), method.clone());
            match route {
                // A signal must not arrive twice.
                "/kill" => self.server.ask(method, &path, &body).await,
                _ => self.server.insist(method, &path, &body).await,
            }
        };
        each(ids, act, |_, status: Status| self.show(&status)).await
    }

    async fn stats(&self, ids: &[Id]) -> Result<ExitCode> {
        let mut rows = Vec::new();
        let ask = async |id: &Id| self.server.get(&format!("/v1/containers/{id}/stats")).await;
        let code = each(ids, ask, |id, stats: Stats| {
            if self.json {
                let mut stats = json!(stats);
                stats["id"] = json!(id);
                return print::json(&stats);
            }
            let known = |value: Option<String>| value.unwrap_or_else(|| "-".into());
            rows.push([
                id.to_string(),
                format!("{:.1}s", stats.usage.wall_seconds),
                known(stats.usage.cpu_seconds.map(|it| format!("{it:.2}s"))),
                known(stats.memory_bytes.map(print::bytes)),
                known(stats.usage.peak_memory_bytes.map(print::bytes)),
                known(stats.pids.map(|count| count.to_string())),
                print::bytes(stats.output_bytes),
            ]);
            Ok(())
        });
        let code = code.await?;
        if !rows.is_empty() {
            let header = ["ID", "WALL", "CPU", "MEMORY", "PEAK", "PIDS", "OUTPUT"];
            print::table(header, rows)?;
        }
        Ok(code)
    }

    async fn shutdown(&self, grace: Option<Span>) -> Result<ExitCode> {
        #[derive(Deserialize)]
        struct Ended {
            left: Vec<Status>,
        }
        let body = json!({"grace": grace});
        let answer = self.server.insist(Method::POST, "/v1/shutdown", &body);
        let Ended { left } = answer.await?;
        if self.json {
            let left = Vec::from_iter(left.iter().map(Status::redacted));
            print::json(&json!({"left": left}))?;
        }
        for status in &left {
            let step = status
                .blocked_on
                .as_ref()
                .map_or("its engine", |on| &on.step);
            let id = &status.id;
            warn(format_args!(
                "{id} is blocked on {step}; the next server will clean it up"
            ));
        }
        Ok(ExitCode::from(if left.is_empty() {
            0
        } else {
            OWN_FAILURE
        }))
    }
}

/// Asks about many containers at once, and takes the answers in order.
async fn each<T>(
    ids: &[Id],
    ask: impl AsyncFn(&Id) -> std::result::Result<T, Trouble>,
    mut take: impl FnMut(&Id, T) -> Result,
) -> Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    for ids in ids.chunks(AT_ONCE) {
        let answers = join_all(ids.iter().map(|id| ask(id))).await;
        for (id, answer) in ids.iter().zip(answers) {
            match answer {
                Ok(answer) => take(id, answer)?,
                Err(Trouble::Refused(error)) => code = Error::from(error.message).report(),
                Err(trouble) => return Err(trouble.into()),
            }
        }
    }
    Ok(code)
}
