//! Tensors and modules that join a runtime at any time: caches, activations and adapters.

use super::annotate::Offloadable;
use super::model::{self, Inventory};
use super::runtime::Runtime;
use crate::error::{Error, Result};
use crate::torch::{Facts, Storage};
use std::collections::{HashMap, VecDeque};
use tch::Tensor;

impl Runtime {
    /// Puts a tensor, or all those of a module, under the budget for as long as they live. They stay ordinary tensors
    /// on the runtime's device, which move out when room is needed and back when used, with their writes.
    ///
    /// A view brings the tensor that it views with it. Tensors that are managed already are left as they are, so a model
    /// can be passed again after it has grown.
    ///
    /// ```
    /// # use tch::{Kind, Tensor};
    /// let runtime = flextensor::Runtime::new(flextensor::Config::new().budget("3MiB".parse()?))?;
    /// let caches: Vec<_> = (0..8).map(|_| Tensor::zeros([512, 512], (Kind::Float, runtime.device()))).collect();
    /// runtime.manage(&caches)?;
    /// caches.iter().for_each(|cache| drop(cache.get(0).fill_(1.0)));
    /// assert_eq!(caches[0].sum(None).double_value(&[]), 512.0);
    /// # Ok::<(), flextensor::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the budget is too small, or a tensor shares its memory with one that was not passed, or cannot be
    /// stored. All are then unchanged.
    pub fn manage(&self, tensors: &impl Offloadable) -> Result<()> {
        self.admit(&Inventory::of_tensors(tensors), false)
    }

    /// Makes managed tensors ordinary ones on the runtime's device, outside the budget. Other threads may go on running
    /// operators on them meanwhile.
    ///
    /// # Errors
    ///
    /// If one cannot be read, the device is full, or a part hides its tensors. Every tensor keeps its values.
    pub fn release(&self, tensors: &impl Offloadable) -> Result<()> {
        model::release(&self.all_tensors_of(tensors)?, self.device())
    }

    /// Fails if some of them may be weights that only their `VarStore` knows.
    fn all_tensors_of(&self, tensors: &impl Offloadable) -> Result<Inventory> {
        let inventory = Inventory::of_tensors(tensors);
        match inventory.unreachable_part().filter(|_| self.engine().has_hidden_weights()) {
            Some(part) => Err(Error::Argument(format!(
                "`{part}` hides its tensors; pass the `Offloaded` model itself, or the variables that you mean"
            ))),
            None => Ok(inventory),
        }
    }

    /// Keeps the managed tensors of a module on the device, in the budget, until the result is dropped. A tensor that
    /// is kept several times streams again when the last lets go.
    ///
    /// # Errors
    ///
    /// If the budget has no room for them, they cannot be read, or a part hides its tensors.
    pub fn keep_resident(&self, tensors: &impl Offloadable) -> Result<Resident> {
        let inventory = self.all_tensors_of(tensors)?;
        let ours = inventory.holdings.iter().filter_map(|holding| {
            Some((self.engine().id_of(&holding.views[0])?, Storage::of(&holding.views[0])?.bytes()))
        });
        let (ids, storages): (Vec<_>, _) = ours.unzip();
        self.engine().controller()?.keep_resident(&ids)?;
        Ok(Resident { runtime: self.clone(), storages })
    }

    /// An empty [`Stash`].
    pub fn stash(&self) -> Stash {
        Stash { runtime: self.clone(), tensors: HashMap::new(), queue: VecDeque::new() }
    }
}

/// Keeps tensors on the device while it lives. See [`Runtime::keep_resident`].
#[must_use = "the tensors may stream again when this is dropped"]
pub struct Resident {
    runtime: Runtime,
    storages: Vec<Tensor>,
}

impl Drop for Resident {
    fn drop(&mut self) {
        // Some may have been released meanwhile.
        let engine = self.runtime.engine();
        let ids: Vec<_> = self.storages.iter().filter_map(|storage| engine.id_of(storage)).collect();
        engine.controller().into_iter().for_each(|controller| controller.let_stream(&ids));
    }
}

/// Tensors by name, kept off the device until they are retrieved. None is dropped, whatever its size or age.
///
/// ```
/// # let runtime = flextensor::Runtime::new(flextensor::Config::new())?;
/// # let activations = tch::Tensor::ones([4, 4], (tch::Kind::Float, runtime.device()));
/// let mut stash = runtime.stash();
/// stash.schedule("layer 3", &activations)?;
/// drop(activations);
/// stash.process()?;
/// let activations = stash.retrieve("layer 3")?;
/// # Ok::<(), flextensor::Error>(())
/// ```
pub struct Stash {
    runtime: Runtime,
    tensors: HashMap<String, Tensor>,
    queue: VecDeque<String>,
}

impl Stash {
    /// Queues a tensor for [`process`](Self::process), which stores the values that it has then.
    ///
    /// # Errors
    ///
    /// If the name is taken.
    pub fn schedule(&mut self, name: impl Into<String>, tensor: &Tensor) -> Result<()> {
        let name = name.into();
        if self.tensors.contains_key(&name) {
            return Err(Error::Argument(format!("the stash has a tensor named `{name}`; retrieve that one first")));
        }
        self.tensors.insert(name.clone(), tensor.shallow_clone());
        self.queue.push_back(name);
        Ok(())
    }

    /// Moves the queued tensors off the device, and returns how many. One that is also held elsewhere is copied.
    ///
    /// # Errors
    ///
    /// If one cannot be stored. It and those after it stay queued, and can be retrieved.
    pub fn process(&mut self) -> Result<usize> {
        let mut count = 0;
        while let Some(name) = self.queue.front() {
            if let Some(tensor) = self.tensors.get_mut(name) {
                if Facts::of(tensor)
                    .is_some_and(|facts| facts.owners > 1 || facts.storage_owners > 1 || facts.is_managed)
                {
                    *tensor = tensor.f_to_device_(tensor.device(), tensor.f_kind()?, false, true)?;
                }
                self.runtime.admit(&Inventory::of_tensors(tensor), true)?;
                count += 1;
            }
            self.queue.pop_front();
        }
        Ok(count)
    }

    /// Takes a tensor out. One that has been processed comes back as an ordinary tensor on the runtime's device.
    ///
    /// # Errors
    ///
    /// If there is none of this name; or if it cannot be read or the device is full, and then it stays.
    pub fn retrieve(&mut self, name: &str) -> Result<Tensor> {
        let missing = || Error::Argument(format!("the stash has no tensor named `{name}`"));
        let tensor = self.tensors.get(name).ok_or_else(missing)?;
        match self.queue.iter().position(|queued| queued == name) {
            Some(at) => drop(self.queue.remove(at)),
            None => self.runtime.release(tensor)?,
        }
        self.tensors.remove(name).ok_or_else(missing)
    }

    /// The names of all its tensors, in no order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }
}
