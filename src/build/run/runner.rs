//! The engine inside a build's process. It is opened for the first step that has to run.

use std::{cell::RefCell, collections::HashMap, rc::Rc, sync::Arc, time::Duration};

use tokio::sync::{Mutex, Notify, oneshot};

use crate::{
    build::error::Result,
    cgroup::Parent,
    engine::{self, Engine, Setup, protocol::Command},
    files::error::failure,
    journal::{Directory, EngineName, Record, Role},
    launch::Attached,
    spec::{Id, Span, Spec, Status},
};

pub struct Runner {
    directory: Directory,
    settings: engine::Settings,
    cgroups: Option<Parent>,
    /// With its cgroups, if it has found them itself.
    engine: Mutex<Option<(Engine, Option<Parent>)>>,
    live: Rc<Live>,
}

#[derive(Default)]
struct Live {
    containers: RefCell<HashMap<Id, oneshot::Sender<Status>>>,
    has_settled: Notify,
}

impl Runner {
    pub fn new(directory: Directory, settings: engine::Settings, cgroups: Option<Parent>) -> Self {
        Self {
            directory,
            settings,
            cgroups,
            engine: Mutex::default(),
            live: Rc::default(),
        }
    }

    async fn engine(&self) -> Result<Engine> {
        let mut opened = self.engine.lock().await;
        if let Some((engine, _)) = &*opened {
            return Ok(engine.clone());
        }
        let cgroups = match &self.cgroups {
            Some(given) => given.clone(),
            None => Parent::discover(self.settings.cgroup_parent.as_deref()).await?,
        };
        let own = self.cgroups.is_none().then(|| cgroups.clone());
        // What a build that was killed has left.
        engine::sweep(&self.directory).await;
        let setup = Setup {
            directory: self.directory.clone(),
            name: EngineName::generate(Role::Foreground),
            settings: self.settings.clone(),
            cgroups,
        };
        let live = self.live.clone();
        let on_change = move |Record { status, .. }| {
            if status.is_settled()
                && let Some(waiting) = live.containers.borrow_mut().remove(&status.id)
            {
                let _ = waiting.send(status);
                live.has_settled.notify_one();
            }
        };
        let engine = Engine::open(setup, on_change).await?;
        Ok(opened.insert((engine, own)).0.clone())
    }

    /// Gives what waits for the container's end. It runs on until [`Self::close`] if that is dropped.
    pub async fn launch(
        &self,
        id: Id,
        spec: Spec,
        to: Attached,
    ) -> Result<impl Future<Output = Result<Status>> + use<>> {
        let engine = self.engine().await?;
        let (sender, status) = oneshot::channel();
        self.live.containers.borrow_mut().insert(id.clone(), sender);
        if let Err(refusal) = engine.launch_attached(id.clone(), Arc::new(spec), to) {
            self.live.containers.borrow_mut().remove(&id);
            return Err(failure(refusal.message).into());
        }
        Ok(async {
            status
                .await
                .map_err(|_| failure("the engine gave no result").into())
        })
    }

    /// Kills what still runs, and releases all that the engine has. It may be repeated.
    pub async fn close(&self) {
        let mut opened = self.engine.lock().await;
        let Some((engine, cgroups)) = opened.clone() else {
            return;
        };
        let ids = Vec::from_iter(self.live.containers.borrow().keys().cloned());
        for id in ids {
            drop(engine.call(Command::Stop {
                id,
                signal: None,
                grace: Some(Span(Duration::ZERO)),
            }));
        }
        while !self.live.containers.borrow().is_empty() {
            self.live.has_settled.notified().await;
        }
        engine.close().await;
        if let Some(cgroups) = cgroups {
            cgroups.leave().await;
        }
        *opened = None;
    }
}
