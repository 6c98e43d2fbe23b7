// Starts the page, and switches views as the address and the token change.

import { h, mount } from "./dom.js";
import { focusMain, header, staleBanner } from "./frame.js";
import { connection, follow, isStale, needsToken } from "./live.js";
import { note, section } from "./parts.js";
import { onRedraw, redraw } from "./redraw.js";
import { viewAt } from "./router.js";
import { visible } from "./text.js";
import { currentToken, setToken } from "./token.js";
import { forgetPicked } from "./view-fleet.js";
import { tokenPrompt } from "./view-token.js";

const show = mount(document.body.appendChild(document.createElement("div")));

let view = viewAt(location.hash);
/** Counts the views that were opened, so that none inherits the elements, and the typed text, of another. */
let opened = 0;
let wantsToken = false;

function open() {
  view.close?.();
  view = viewAt(location.hash);
  opened += 1;
  wantsToken = false;
  follow(view.resources);
  draw();
  scrollTo(0, 0);
  focusMain();
}

/** @param {string} token */
function useToken(token) {
  setToken(token);
  forgetPicked();
  connection.failure = undefined;
  open();
}

function tokenButton() {
  if (currentToken()) return h("button", { type: "button", onclick: () => useToken("") }, "Forget token");
  const onclick = () => {
    wantsToken = !wantsToken;
    redraw();
  };
  return !needsToken() && h("button", { type: "button", "aria-pressed": String(wantsToken), onclick }, "Token");
}

/** A reply that the view cannot handle, perhaps from a newer server, must not freeze the page on old data. */
function renderView() {
  try {
    return view.render();
  } catch (error) {
    reportError(error);
    return section("This screen cannot be shown", note(String(error)), note("If the server was upgraded, reload the page."));
  }
}

function draw() {
  const isPrompting = needsToken() || wantsToken;
  const wasPrompting = document.querySelector(".prompt") !== null;
  const refusal = needsToken() && currentToken() ? connection.failure?.message : undefined;
  const content = isPrompting ? tokenPrompt(refusal, useToken) : renderView();
  show([
    header(tokenButton()),
    staleBanner(),
    h("main", { key: `${opened} ${isPrompting}`, tabindex: -1, class: isStale() && "is-stale" }, content),
  ]);
  if (isPrompting && !wasPrompting) document.querySelector("input")?.focus();
  const title = visible(`${isStale() ? "Stale: " : ""}${isPrompting ? "Token" : view.title()} · unmoor`);
  if (document.title !== title) document.title = title;
}

onRedraw(draw);
addEventListener("hashchange", open);
// Ages and countdowns move on between changes.
setInterval(redraw, 1000);
follow(view.resources);
draw();
