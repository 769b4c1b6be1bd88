// The page's frame: signing in, the navigation, and which screen is shown.

import "./style.css";
import { render } from "preact";
import { useEffect } from "preact/hooks";
import { call, get, isOffline, messageOf, type Session, session, signInNote } from "./api";
import { followEvents, useLoad } from "./live";
import { Await, Empty, Notice, ViewerContext } from "./parts";
import { SandboxScreen } from "./sandbox/screen";
import { Sandboxes } from "./sandboxes";
import { Speed } from "./speed";
import { Store, useStore } from "./store";
import { Templates } from "./templates";
import { isDark, switchTheme } from "./theme";
import { TreeScreen } from "./tree/screen";
import type { Caller, Status } from "./types";

const SCREENS = { sandboxes: "Sandboxes", tree: "Tree", templates: "Templates", speed: "Speed" };
const route = new Store<string[]>([]);

async function followLocation(): Promise<void> {
  const ticket = location.hash.match(/^#ticket=(.*)/)?.[1];
  if (ticket) {
    history.replaceState(null, "", "#/sandboxes");
    try {
      session.set(await call<Session>("POST", "/sessions", { ticket }));
    } catch (error) {
      signInNote.set(messageOf(error));
    }
  }
  route.set(location.hash.split("/").slice(1));
}

function SignIn() {
  const note = useStore(signInNote);
  const submit = (fields: FormData): void => {
    const [key = "", project] = ["key", "project"].map((name) => String(fields.get(name)).trim());
    const isSendable = /^[ -~]+$/.test(key + project);
    signInNote.set(isSendable ? "" : "A key and a project have only plain letters, digits and signs.");
    if (isSendable) session.set({ key, project });
  };
  return (
    <main class="sign-in">
      <form
        onSubmit={(event) => {
          event.preventDefault();
          submit(new FormData(event.currentTarget));
        }}
      >
        <h1>
          <img src="icon.svg" alt="" /> Forkling
        </h1>
        <p>
          Run <code>forkling ui</code> for a link that signs you in, or enter a key.
        </p>
        {note && (
          <p class="error" role="alert">
            {note}
          </p>
        )}
        <label>
          Key <input name="key" type="password" autocomplete="off" required />
        </label>
        <label>
          Project, if it is not the key's own <input name="project" />
        </label>
        <button type="submit" class="primary">
          Sign in
        </button>
      </form>
    </main>
  );
}

function Screen({ path: [screen, id, tab] }: { path: string[] }) {
  switch (screen || "sandboxes") {
    case "sandboxes":
      return id ? <SandboxScreen key={id} id={id} tab={tab} /> : <Sandboxes />;
    case "tree":
      return <TreeScreen key={id} root={id} />;
    case "templates":
      return <Templates build={id} />;
    case "speed":
      return <Speed />;
    default:
      return <Empty title="There is no such page">Choose one above.</Empty>;
  }
}

function SignedIn({ own }: { own: Session }) {
  const path = useStore(route);
  const [offline, dark] = [useStore(isOffline), useStore(isDark)];
  const who = useLoad("", () => Promise.all([get<Caller>("/caller"), get<Status>("/status")]), {
    live: false,
  });
  useEffect(() => {
    const stop = new AbortController();
    followEvents(stop.signal);
    return () => stop.abort();
  }, []);
  const caller = who.data?.[0];
  return (
    <>
      <header>
        <a class="brand" href="#/sandboxes">
          <img src="icon.svg" alt="" /> Forkling
        </a>
        <nav aria-label="Screens">
          {Object.entries(SCREENS).map(([name, title]) => (
            <a key={name} href={`#/${name}`} aria-current={name === (path[0] || "sandboxes") && "page"}>
              {title}
            </a>
          ))}
        </nav>
        <div class="row">
          <span class="muted">{caller && `${own.project || caller.project}, ${caller.role}`}</span>
          <button type="button" onClick={switchTheme}>
            {dark ? "Light" : "Dark"}
          </button>
          <button type="button" onClick={() => session.set(null)}>
            Sign out
          </button>
        </div>
      </header>
      {offline && (
        <p class="offline" role="alert">
          The connection to the daemon is lost. This page keeps trying; if the daemon was stopped, run{" "}
          <code>forkling start</code>.
        </p>
      )}
      <main>
        <Await loaded={who} what="your key's role">
          {([{ role, project }, status]) => (
            <ViewerContext.Provider
              value={{
                mayWrite: role === "user" || role === "administrator",
                isOperator: role === "administrator" && project === "default",
                status,
              }}
            >
              <Screen path={path} />
            </ViewerContext.Provider>
          )}
        </Await>
      </main>
      <Notice />
    </>
  );
}

function Page() {
  const own = useStore(session);
  return own ? <SignedIn key={JSON.stringify(own)} own={own} /> : <SignIn />;
}

addEventListener("hashchange", followLocation);
await followLocation();
render(<Page />, document.body);
