// The state of the connection, and the banner that warns when the page may be out of date.

import { h } from "./dom.js";
import { askForToken, token } from "./token.js";
import { duration, sentence } from "./format.js";

/** Returns {tone, label}, and a text unless all is well. */
export function connectionState(session) {
  const { error, fleet } = session;
  const status = session.status();
  const held = fleet.synced ? ` This is the fleet as it was ${duration(Date.now() - session.lastEventAt)} ago.` : "";
  if (error?.code === "unauthenticated" || error?.code === "forbidden") {
    const text = error.code === "unauthenticated" && !token() ? "This registry needs a token." : sentence(error.message);
    return { tone: "bad", label: "No access", text: text + held, needsToken: true };
  }
  if (error) return { tone: "bad", label: "Disconnected", text: `${sentence(error.message)} Trying again.${held}` };
  if (!session.live) return { tone: "", label: "Connecting" };
  // The part of the page that lacks an answer says so itself.
  if (fleet.settled) return session.replies.anyFailing() ? { tone: "warn", label: "Partly live" } : { tone: "good", label: "Live" };
  if (status?.stale_seconds > 0) {
    const lost = duration(Math.ceil(status.stale_seconds) * 1000);
    return { tone: "warn", label: "Stale",
      text: `This replica has not reached etcd for ${lost}, and answers from memory. Changes since then are not shown.` };
  }
  const cause = status?.unsettled_reason ? `: ${status.unsettled_reason}` : "";
  return { tone: "warn", label: "Unsettled",
    text: `Live engines may look absent, incomplete or expired${cause}. Those seen before are kept as they were.` };
}

export function banner({ tone, label, text, needsToken }) {
  return text && h("p.banner", { class: tone }, h("b", label), h("span", text),
    needsToken && h("button", { onclick: askForToken }, "Enter a token"));
}
