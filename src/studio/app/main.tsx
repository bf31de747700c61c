import { render, type VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { storeTokenFromUrl } from "./api.ts";
import { RunsView } from "./runs-view.tsx";
import { useStored } from "./storage.ts";
import { WriteView } from "./write-view.tsx";

const THEMES = ["auto", "light", "dark"];

function Studio(): VNode {
  const [hash, setHash] = useState(location.hash);
  const [theme, setTheme] = useStored("theme", "auto");
  useEffect(
    () => addEventListener("hashchange", () => (storeTokenFromUrl() ? location.reload() : setHash(location.hash))),
    [],
  );
  document.documentElement.dataset.theme = theme;
  const isRunsView = hash === "#runs";
  return (
    <>
      <header class="top">
        <h1>
          dpwriter <span>studio</span>
        </h1>
        <nav aria-label="Views">
          <a href="#write" aria-current={isRunsView ? undefined : "page"}>
            Write
          </a>
          <a href="#runs" aria-current={isRunsView ? "page" : undefined}>
            Runs
          </a>
        </nav>
        <button
          type="button"
          class="quiet"
          onClick={() => setTheme(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length])}
        >
          Theme: {theme}
        </button>
      </header>
      {/* Hidden instead of unmounted, so that a generation continues while the Runs view is open. */}
      <WriteView hidden={isRunsView} />
      {isRunsView && <RunsView />}
    </>
  );
}

storeTokenFromUrl();
render(<Studio />, document.body);
