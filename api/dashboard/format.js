// Formats values as the command line does.

import { now } from "./clock.js";

const AXES = ["dp", "pp", "tp", "pcp"];

export const byText = new Intl.Collator("en", { numeric: true }).compare;
export const shortID = (id) => id.slice(0, 8);
export const number = new Intl.NumberFormat("en").format;
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const UNKNOWN_MODEL = "Model not known yet";
export const modelName = (model) => (model.name || UNKNOWN_MODEL) + (model.revision ? `@${model.revision}` : "");
export const shortWeights = (weights) => weights.split(":").at(-1).slice(0, 12);
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${text.endsWith(".") ? "" : "."}`;

export function duration(ms) {
  const s = Math.floor(Math.max(ms, 0) / 1000);
  if (s < 120) return `${s}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m`;
  if (s < 48 * 3600) return `${Math.floor(s / 3600)}h${String(Math.floor(s / 60) % 60).padStart(2, "0")}m`;
  return `${Math.floor(s / 86400)}d`;
}

export const age = (time) => duration(now() - Date.parse(time));

const DATE = new Intl.DateTimeFormat("sv");
const TIME = new Intl.DateTimeFormat("en-GB", { hour: "2-digit", minute: "2-digit", second: "2-digit", timeZoneName: "short" });

/** A time in the reader's zone, with its date unless that is today. */
export function clockTime(time) {
  const date = DATE.format(Date.parse(time));
  return `${date === DATE.format(now()) ? "" : `${date} `}${TIME.format(Date.parse(time))}`;
}

export const exitNote = ({ exit_code, signal }) => [exit_code !== undefined && `, exit code ${exit_code}`, signal && `, ${signal}`];

/** Joins the first items, and counts the rest. */
export function shortList(items, most, name = String) {
  const first = items.slice(0, most).map(name).join(", ");
  return items.length > most ? `${first} and ${number(items.length - most)} more` : first;
}

const used = (parallel, axes) => axes.filter((axis) => axis === "tp" || parallel[axis] > 1);

export const layout = (parallel) => used(parallel, [...AXES, "dcp"]).map((axis) => axis + parallel[axis]).join("×");

/** Leaves out the axes that the layout does not use. */
export const rankName = (parallel, rank, axes = AXES) => used(parallel, axes).map((axis) => `${axis}=${rank[axis]}`).join("/");

export const rankKey = (rank) => AXES.map((axis) => rank[axis]).join();

const cordonNote = ({ host, reason }) => `host ${host} is cordoned${reason ? `: ${reason}` : ""}`;

/** Explains an engine's state in a few words, naming at most so many ranks. */
export function stateReason(engine, ranks = 2) {
  if (engine.reason === "starting" && (engine.hosts.length === 0 || engine.missing.length === 0)) return "starting";
  if (engine.state !== "down" && engine.nodes?.some((node) => node.lost)) return engine.reason;
  if (engine.state === "incomplete") return `missing ${shortList(engine.missing, ranks, (rank) => rankName(engine.parallel, rank))}`;
  if (engine.state === "draining") {
    return [engine.drain?.reason, engine.cordon && cordonNote(engine.cordon), engine.work].filter(Boolean).join("; ");
  }
  if (engine.state !== "unready") return engine.reason ?? "";
  if (engine.reason !== "endpoint_taken") return engine.reason || "it reports not ready";
  return `a later boot${engine.endpoint_holder ? `, of ${engine.endpoint_holder},` : ""} has its endpoint`;
}
