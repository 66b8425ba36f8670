//! Accepts a container: records it, claims its id, and starts its task.

use std::{fs, io, rc::Rc, sync::Arc};

use super::{
    Engine, Expiry,
    container::{Container, Keeps, now},
    driver, pods,
    protocol::{Reason, Refusal},
};
use crate::{
    journal::Claim,
    launch::{Attached, Route, RunOutput},
    lifecycle::Machine,
    output::Stream,
    spec::{Id, Spec, Status, cause},
};

pub fn unwritable(engine: &Engine, error: &io::Error) -> Refusal {
    let directory = engine.home.directory().path();
    let cause = cause(error);
    let message = format!("cannot write to {directory:?}: {cause}");
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            Reason::StorageFull.because(format!("{message} (free some space, as with sortie rm)"))
        }
        _ => Reason::Failed.because(message),
    }
}

impl Engine {
    /// Launches a container on the caller's streams. Without `keep` it leaves no record.
    pub fn launch_attached(&self, id: Id, spec: Arc<Spec>, to: Attached) -> Result<(), Refusal> {
        self.launch(id, spec, Some(to), false, None)
    }

    /// One that is `held` waits to be started.
    pub(super) fn launch(
        &self,
        id: Id,
        spec: Arc<Spec>,
        attached: Option<Attached>,
        held: bool,
        expiry: Option<Expiry>,
    ) -> Result<(), Refusal> {
        let check_expiry = || expiry.map_or(Ok(()), Expiry::check);
        // Only the check after the claim decides. This one keeps an id that has gone to another
        // engine out of the journal.
        check_expiry()?;
        if self.containers.borrow().contains_key(&id) {
            return Err(taken(&id));
        }
        let parent = spec.parent.as_ref().map(|id| pods::find_parent(self, id));
        let parent = parent.transpose()?;
        if let Some(owner) = spec.network.container() {
            pods::find_network_owner(self, owner)?;
        }
        self.check_room(spec.engine_mate().is_some())?;

        let is_ephemeral = attached.as_ref().is_some_and(|caller| !caller.keeps_logs);
        let now = now();
        let mut status = Status::queued(id.clone(), spec, now.wall);
        if !is_ephemeral {
            let folder = self.home.directory().container(&id);
            [status.stdout_path, status.stderr_path] =
                Stream::BOTH.map(|stream| Some(stream.path(&folder)));
        }
        let mut machine = Machine::new(status, now);
        let actions = machine.launch(held, attached.is_some(), now);
        let route = attached.map_or(Route::Logs, Route::from);
        let container = Container::new(self, machine, route, is_ephemeral);
        self.claim(&container)?;
        check_expiry().inspect_err(|_| self.give_up_claim(&id))?;

        if let Some(parent) = parent {
            pods::link(&parent, &container);
        }
        self.containers.borrow_mut().insert(id, container.clone());
        container.publish(self);
        let _ = container.carry_out(self, actions);
        driver::set_going(self, &container);
        Ok(())
    }

    /// Launches a container of a run. It gets an id of its own, whatever its spec says.
    pub(super) fn launch_gathered(
        &self,
        spec: Arc<Spec>,
        output: Rc<RunOutput>,
        held: bool,
    ) -> Result<Rc<Container>, Refusal> {
        self.check_room(false)?;
        // What these acquire can be found again only through the journal.
        let needs_journal = spec.network.gives_interface()
            || spec.bundle.is_some()
            || spec.layer.is_some()
            || spec.limits.disk.is_some();
        let id = Id::generate();
        let now = now();
        let mut machine = Machine::new(Status::queued(id.clone(), spec, now.wall), now);
        let actions = machine.launch(held, false, now);
        let container = if needs_journal {
            let container = Container::new(self, machine, Route::Run(output), true);
            self.claim(&container).map(|()| container)?
        } else {
            let folder = self
                .run_folders
                .take()
                .map_err(|error| unwritable(self, &error))?;
            Container::in_folder(folder, machine, Route::Run(output), Keeps::Nothing)
        };

        self.containers.borrow_mut().insert(id, container.clone());
        let _ = container.carry_out(self, actions);
        driver::set_going(self, &container);
        Ok(container)
    }

    /// A pod cannot move, so its children are taken for as long as there is any way.
    fn check_room(&self, is_child: bool) -> Result<(), Refusal> {
        let count = self.containers.borrow().len();
        if self.shutting_down.get() || (self.retiring.get() && !is_child) {
            return Err(Reason::EngineFull.because("the engine takes no more containers"));
        }
        let (reason, room) = match is_child {
            true => (Reason::Ceiling, self.capacity + self.capacity / 8),
            false => (Reason::EngineFull, self.capacity),
        };
        if count >= room {
            let message =
                format!("an engine has descriptors for {room} containers (raise ulimit -n)");
            return Err(reason.because(message));
        }
        Ok(())
    }

    fn claim(&self, container: &Container) -> Result<(), Refusal> {
        self.reserve_for(self.containers.borrow().len() + 1);
        (self.journal.append(container.first_entries()))
            .map_err(|error| unwritable(self, &error))?;
        let refusal = match self.home.claim(container.id()) {
            Ok(Claim::Won) => return Ok(()),
            Ok(Claim::Taken) => taken(container.id()),
            Err(error) => unwritable(self, &error),
        };
        self.journal.drop_id(container.id().clone());
        Err(refusal)
    }

    /// The journal goes first. A recovery would start a claimed id that the journal has.
    fn give_up_claim(&self, id: &Id) {
        self.journal.drop_id(id.clone());
        if let Err(error) = self
            .home
            .directory()
            .discard(id)
            .and_then(fs::remove_dir_all)
        {
            tracing::warn!("{id}: cannot give up the id: {}", cause(&error));
        }
    }
}

fn taken(id: &Id) -> Refusal {
    Reason::IdTaken.because(format!(
        "the id {id} is on record (choose another, or sortie rm {id})"
    ))
}
