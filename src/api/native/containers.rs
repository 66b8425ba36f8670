//! The routes that launch, list and act on containers.

use std::{sync::Arc, time::Duration};

use axum::{extract::State, response::Response};
use hyper::{StatusCode, header};
use serde::Deserialize;
use tokio::time::timeout;

use super::{
    extract::{Flag, Json, Params, PathId, bad_query},
    reply,
};
use crate::{
    engine::{
        Outline,
        protocol::{Answer, Command},
    },
    service::{
        ApiError, Code, Service,
        find::{Found, Ordered, Place, finished},
        launch::Mode,
        list::Filter,
        lookup::Container,
        view::View,
        workload::{self, Progress, Request, Trouble, Workload},
    },
    spec::{self, Id, Signal, Span, Spec, Update},
};

type App = State<Arc<Service>>;
type Answered = Result<Response, ApiError>;

const DEFAULT_PAGE: usize = 1000;
const MAX_PAGE: usize = 10_000;
/// After this an inspection makes do with the last status that the engine sent.
const INSPECT_DEADLINE: Duration = Duration::from_secs(1);

/// How far a container must have come before a request is answered.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Until {
    Created,
    Running,
    Outcome,
    Finished,
}

impl Until {
    fn holds(self, outline: &Outline) -> bool {
        match self {
            // One that failed to start is followed on, so that the answer says why.
            Self::Running => outline.has_run(),
            Self::Created => outline.state == spec::State::Created || outline.has_run(),
            Self::Outcome => outline.outcome.is_some(),
            Self::Finished => false,
        }
    }

    /// The same for a workload, whose outcome is that of its last attempt.
    fn holds_for(self, progress: &Progress) -> bool {
        match self {
            Self::Created => !progress.is_starting && !progress.wants_start,
            Self::Running => progress.phase == workload::Phase::Running || progress.is_over(),
            Self::Outcome | Self::Finished => progress.is_over(),
        }
    }

    /// The earliest state in which it can hold.
    fn state(self) -> spec::State {
        match self {
            Self::Created => spec::State::Created,
            Self::Running => spec::State::Running,
            Self::Outcome => spec::State::Destroying,
            Self::Finished => spec::State::Finished,
        }
    }
}

/// Answers with the status once it has come that far, or at the timeout.
async fn answer(service: &Service, mut found: Found, until: Until, most: Option<Span>) -> Answered {
    let following = service.follow(&mut found, |outline| until.holds(outline));
    match most {
        Some(most) => timeout(most.0, following).await.unwrap_or(Ok(()))?,
        None => following.await?,
    }
    Ok(status(&found.view))
}

/// As [`answer`], for a workload. Without `until` it answers at once.
async fn answer_for(workload: &Workload, until: Option<Until>, most: Option<Span>) -> Answered {
    if let Some(until) = until {
        let waiting = workload.until(|state| until.holds_for(&state.progress));
        let _ = timeout(most.map_or(Span::MAX, |most| most.0), waiting).await;
    }
    Ok(status(&workload.view()))
}

/// Makes a request of a workload, which has its effect whether or not the client waits.
async fn ask(workload: &Arc<Workload>, request: Request, later: Later) -> Answered {
    let began = tokio::time::Instant::now();
    let most = later.timeout.map_or(Span::MAX, |most| most.0);
    let replied = timeout(
        later.wait.map_or(Duration::ZERO, |_| most),
        workload.request(request),
    );
    match replied.await {
        Ok(Err(trouble @ Trouble::IsRemoving)) => return Err(trouble.into()),
        // The status tells of a start that has failed.
        Ok(_) => {}
        Err(_) => workload.flush().await?,
    }
    let until = later.wait.filter(|_| !matches!(request, Request::Stop(_)));
    answer_for(
        workload,
        until,
        Some(Span(most.saturating_sub(began.elapsed()))),
    )
    .await
}

fn status(view: &View) -> Response {
    reply::typed(reply::JSON, view.line_now())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Later {
    wait: Option<Until>,
    timeout: Option<Span>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launch {
    wait: Option<Until>,
    timeout: Option<Span>,
    start: Option<Flag>,
}

pub async fn post(service: App, Params(later): Params<Launch>, body: Json<Spec>) -> Answered {
    let Json(mut spec, memory) = body;
    let starts = later.start.is_none_or(|flag| flag.0);
    let id = spec.id.get_or_insert_with(Id::generate).clone();
    service.workloads.until_recovered().await;
    let (is_new, mut response) = if spec.has_policy() || service.workloads.get(&id).is_some() {
        let (is_new, workload) = service.launch_workload(id.clone(), spec, starts).await?;
        drop(memory);
        (
            is_new,
            answer_for(&workload, later.wait, later.timeout).await?,
        )
    } else {
        service.address_attempts(&mut spec);
        let awaits = later.wait.map(Until::state);
        let launched = service.launch(spec, Mode { starts, awaits }).await?;
        drop(memory);
        let response = match later.wait {
            Some(until) => answer(&service, launched.found, until, later.timeout).await?,
            None => status(&launched.found.view),
        };
        (launched.created, response)
    };
    if is_new {
        *response.status_mut() = StatusCode::CREATED;
        let location = format!("/v1/containers/{id}").parse().ok();
        (response.headers_mut()).extend(location.map(|path| (header::LOCATION, path)));
    }
    Ok(response)
}

pub async fn put(
    service: App,
    PathId(id): PathId,
    later: Params<Launch>,
    mut body: Json<Spec>,
) -> Answered {
    if let Some(other) = body.0.id.replace(id.clone()).filter(|other| *other != id) {
        let message = format!("id: the body says {other}, and the path {id}");
        return Err(Code::InvalidSpec.because(message));
    }
    post(service, later, body).await
}

pub async fn inspect(service: App, container: Container) -> Answered {
    let id = match &container {
        Container::Launched(id) => id,
        Container::Workload(workload) => return Ok(status(&workload.view())),
    };
    let found = service.find(id).await?;
    let Place::Live(engine, _) = &found.place else {
        return Ok(status(&found.view));
    };
    // An engine does not report the short states before and after `running`.
    let known = found.view.outline();
    let is_steady = known.state == spec::State::Running && !known.is_blocked;
    if is_steady && engine.client().is_some() {
        return Ok(status(&found.view));
    }
    service.fleet.reach(engine).await?;
    let asked = service.order(id, Command::Inspect { id: id.clone() });
    match timeout(INSPECT_DEADLINE, asked).await {
        Ok(ordered) => Ok(result(ordered?)),
        Err(_) => Ok(status(&service.find(id).await?.view)),
    }
}

/// What a command's route answers.
fn result(ordered: Ordered) -> Response {
    match ordered {
        Ordered::Answered(Answer::Record(record), _) => reply::value(&record.status),
        Ordered::Answered(Answer::Stats(stats), _) => reply::value(&stats),
        Ordered::Answered(_, Found { view, .. }) | Ordered::TooLate(view) => status(&view),
    }
}

/// For a command that makes no sense unless the container is live.
pub async fn order_live(
    service: &Service,
    container: &Container,
    command: impl FnOnce(Id) -> Command,
) -> Answered {
    match container {
        Container::Launched(id) => match service.order(id, command(id.clone())).await? {
            Ordered::TooLate(_) => Err(finished(id)),
            answered => Ok(result(answered)),
        },
        Container::Workload(workload) => match workload.order(command).await? {
            Answer::Stats(stats) => Ok(reply::value(&stats)),
            _ => Ok(status(&workload.view())),
        },
    }
}

/// For a command that ends the container, and so is harmless after the end.
async fn order_end(service: &Service, id: &Id, command: Command, later: Later) -> Answered {
    match (service.order(id, command).await?, later.wait) {
        (Ordered::Answered(_, found), Some(until)) => {
            answer(service, found, until, later.timeout).await
        }
        (ordered, _) => Ok(result(ordered)),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    until: Option<Until>,
    timeout: Option<Span>,
}

pub async fn wait(service: App, container: Container, Params(wait): Params<Wait>) -> Answered {
    let until = wait.until.unwrap_or(Until::Finished);
    match container {
        Container::Launched(id) => {
            answer(&service, service.find(&id).await?, until, wait.timeout).await
        }
        Container::Workload(workload) => answer_for(&workload, Some(until), wait.timeout).await,
    }
}

pub async fn start(service: App, container: Container, Params(later): Params<Later>) -> Answered {
    let id = match container {
        Container::Launched(id) => id,
        Container::Workload(workload) => return ask(&workload, Request::Start, later).await,
    };
    match (
        service
            .order(&id, Command::Start { id: id.clone() })
            .await?,
        later.wait,
    ) {
        (Ordered::TooLate(_), _) => Err(finished(&id)),
        (Ordered::Answered(_, found), Some(until)) => {
            answer(&service, found, until, later.timeout).await
        }
        (answered, None) => Ok(result(answered)),
    }
}

pub async fn stats(service: App, container: Container) -> Answered {
    order_live(&service, &container, |id| Command::Stats { id }).await
}

pub async fn pause(service: App, container: Container) -> Answered {
    order_live(&service, &container, |id| Command::Pause { id }).await
}

pub async fn resume(service: App, container: Container) -> Answered {
    order_live(&service, &container, |id| Command::Resume { id }).await
}

pub async fn update(service: App, container: Container, body: Json<Update>) -> Answered {
    let Json(update, _memory) = body;
    update.validate()?;
    let Container::Workload(workload) = &container else {
        let update = update.into();
        return order_live(&service, &container, |id| Command::Update { id, update }).await;
    };
    let changing = workload.change(|definition| {
        let spec = &mut definition.spec;
        spec.limits = spec.limits.merged(&update.limits);
        spec.ports = update.ports.clone().or(spec.ports.take());
        spec.endpoints = update.endpoints.clone().or(spec.endpoints.take());
        Ok::<_, ApiError>(update)
    });
    changing.await?;
    Ok(status(&workload.view()))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stop {
    signal: Option<Signal>,
    grace: Option<Span>,
}

pub async fn stop(
    service: App,
    container: Container,
    Params(later): Params<Later>,
    Json(Stop { signal, grace }, _): Json<Stop>,
) -> Answered {
    match container {
        Container::Launched(id) => {
            let command = Command::Stop {
                id: id.clone(),
                signal,
                grace,
            };
            order_end(&service, &id, command, later).await
        }
        Container::Workload(workload) => {
            ask(
                &workload,
                Request::Stop(workload.stop_with(signal, grace)),
                later,
            )
            .await
        }
    }
}

pub async fn restart(
    service: App,
    container: Container,
    Params(later): Params<Later>,
    Json(Stop { signal, grace }, _): Json<Stop>,
) -> Answered {
    let workload = match container {
        Container::Launched(id) => service.wrap(service.find(&id).await?)?,
        Container::Workload(workload) => workload,
    };
    ask(
        &workload,
        Request::Restart(workload.stop_with(signal, grace)),
        later,
    )
    .await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kill {
    signal: Option<Signal>,
}

pub async fn kill(
    service: App,
    container: Container,
    Params(later): Params<Later>,
    Json(kill, _): Json<Kill>,
) -> Answered {
    let signal = kill.signal.unwrap_or(Signal::KILL);
    let workload = match container {
        Container::Launched(id) => {
            let command = Command::Kill {
                id: id.clone(),
                signal,
            };
            return order_end(&service, &id, command, later).await;
        }
        Container::Workload(workload) => workload,
    };
    match workload.kill(signal).await {
        Err(trouble) if !workload.state().progress.is_over() => Err(trouble.into()),
        _ => answer_for(&workload, later.wait, later.timeout).await,
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Delete {
    force: Flag,
}

pub async fn delete(
    service: App,
    container: Container,
    Params(Delete { force: Flag(force) }): Params<Delete>,
) -> Result<StatusCode, ApiError> {
    match container {
        Container::Launched(id) => service.remove_launched(&id, force).await?,
        Container::Workload(workload) => match workload.remove(force, false).await {
            Err(Trouble::IsRunning) => {
                let name = &workload.definition().name;
                let message = format!("{name} is running; stop it first, or force the removal");
                return Err(Code::WrongState.because(message));
            }
            removed => removed?,
        },
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn list(service: App, Params(pairs): Params<Vec<(String, String)>>) -> Answered {
    let mut filter = Filter {
        limit: DEFAULT_PAGE,
        ..Filter::default()
    };
    for (name, value) in &pairs {
        let invalid = |why| bad_query(format_args!("{name:.100}: {why}"));
        narrow(&mut filter, name, value).map_err(invalid)?;
    }
    Ok(reply::typed(reply::JSON, service.list(filter).await?))
}

#[derive(Debug, thiserror::Error)]
enum FilterError {
    #[error(transparent)]
    State(#[from] serde_json::Error),
    #[error(transparent)]
    After(#[from] spec::ValueError),
    #[error("it is not a number above zero")]
    Limit,
    #[error("unknown field, expected `state`, `label`, `limit` or `after`")]
    Unknown,
}

fn narrow(filter: &mut Filter, name: &str, value: &str) -> Result<(), FilterError> {
    match name {
        "state" => {
            for state in value.split(',') {
                (filter.states).push(serde_json::from_value(state.trim().into())?);
            }
        }
        "label" => filter.labels.push(match value.split_once('=') {
            Some((key, value)) => (key.into(), Some(value.into())),
            None => (value.into(), None),
        }),
        "after" => filter.after = Some(value.parse()?),
        "limit" => {
            let limit = value.parse().ok().filter(|limit| *limit > 0);
            filter.limit = MAX_PAGE.min(limit.ok_or(FilterError::Limit)?);
        }
        _ => return Err(FilterError::Unknown),
    }
    Ok(())
}
