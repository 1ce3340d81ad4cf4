//! A model of Valkey on paused time. It runs the crate's own script, in the same version of Lua.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlua::{Function, Lua};
use tokio::time::{Instant, sleep, sleep_until};
use tower::BoxError;
use tower_safe_retry::Pacing;
use tower_safe_retry::test_util::in_fleet;

/// The commands that the script uses. Its caller sets `NOW`, in microseconds.
const COMMANDS: &str = "
    local commands = {}
    DATA, EXPIRY = {}, {}
    function commands.TIME() return {tostring(math.floor(NOW / 1e6)), tostring(NOW % 1e6)} end
    function commands.DEL(key) DATA[key] = nil end
    function commands.PEXPIRE(key, span) EXPIRY[key] = NOW + span * 1000 end
    function commands.HGET(key, field) return DATA[key] and DATA[key][field] or false end
    function commands.HDEL(key, field) DATA[key][field] = nil end
    function commands.HSET(key, field, value)
      DATA[key] = DATA[key] or {}
      local added = DATA[key][field] and 0 or 1
      DATA[key][field] = value
      return added
    end
    function commands.HGETALL(key)
      local all = {}
      for field, value in pairs(DATA[key]) do all[#all + 1] = field; all[#all + 1] = value end
      return all
    end
    local function call(name, key, ...)
      if key and EXPIRY[key] and EXPIRY[key] < NOW then DATA[key], EXPIRY[key] = nil, nil end
      return commands[name](key, ...)
    end
    redis = {call = call, pcall = call}
";

/// The store's clock at the start, in microseconds.
const EPOCH: f64 = 1.8e15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// It refuses all commands, and comes back empty.
    Killed,
    /// It runs them only afterwards.
    Hangs,
}

pub struct Store {
    start: Instant,
    /// With the seconds in which it lasts.
    fault: Option<(Fault, Range<f64>)>,
    state: Mutex<State>,
}

struct State {
    lua: Lua,
    script: Option<Function>,
    was_emptied: bool,
    /// The member that sent each command, and when.
    commands: Vec<(usize, Duration)>,
}

impl Store {
    pub fn new(fault: Option<(Fault, Range<f64>)>) -> Arc<Self> {
        let lua = Lua::new();
        lua.load(COMMANDS).exec().unwrap();
        let state = State {
            lua,
            script: None,
            was_emptied: false,
            commands: Vec::new(),
        };
        Arc::new(Self {
            start: Instant::now(),
            fault,
            state: Mutex::new(state),
        })
    }

    /// The `pacing` of a `member`, which is this `delay` away in each direction.
    pub fn join(self: &Arc<Self>, pacing: Pacing, member: usize, delay: Duration) -> Pacing {
        let store = self.clone();
        in_fleet(pacing, "fleet", move |script, key, arguments| {
            let store = store.clone();
            async move {
                (store.state.lock().unwrap().commands).push((member, store.start.elapsed()));
                sleep(delay).await;
                let result = store.eval(script, &key, arguments).await;
                sleep(delay).await;
                result
            }
        })
    }

    /// Sets a `field` of each key, as another program might.
    pub fn overwrite(&self, field: &[u8], value: &[u8]) {
        let lua = &self.state.lock().unwrap().lua;
        let code = "local field, value = ... for _, hash in pairs(DATA) do hash[field] = value end";
        let arguments = [field, value].map(|it| lua.create_string(it).unwrap());
        lua.load(code).call(<(_, _)>::from(arguments)).unwrap()
    }

    pub fn commands(&self) -> Vec<(usize, Duration)> {
        self.state.lock().unwrap().commands.clone()
    }

    async fn eval(
        &self,
        script: &str,
        key: &str,
        arguments: Vec<u64>,
    ) -> Result<Vec<u64>, BoxError> {
        let (now, mut is_empty) = (self.start.elapsed().as_secs_f64(), false);
        match &self.fault {
            Some((Fault::Killed, during)) if during.contains(&now) => return Err("refused".into()),
            Some((Fault::Killed, during)) => is_empty = now >= during.end,
            Some((Fault::Hangs, during)) if during.contains(&now) => {
                sleep_until(self.start + Duration::from_secs_f64(during.end)).await;
            }
            _ => {}
        }
        let state = &mut *self.state.lock().unwrap();
        let (lua, globals) = (&state.lua, state.lua.globals());
        if is_empty && !std::mem::replace(&mut state.was_emptied, true) {
            globals.set("DATA", lua.create_table().unwrap()).unwrap();
        }
        let now = EPOCH + self.start.elapsed().as_micros() as f64;
        globals.set("NOW", now).unwrap();
        globals.set("KEYS", [key]).unwrap();
        (globals.set("ARGV", Vec::from_iter(arguments.iter().map(u64::to_string)))).unwrap();
        let script =
            (state.script).get_or_insert_with(|| lua.load(script).into_function().unwrap());
        // A fault of the script must not pass for one of the store.
        Ok(script.call(()).unwrap_or_else(|error| {
            eprintln!("{error}");
            std::process::abort()
        }))
    }
}
