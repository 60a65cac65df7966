// A command on the page works as it is copied, so it names this registry.

import { h } from "./dom.js";

const server = new URL(".", location.href).href.slice(0, -1);

/** text starts with "kvregistry", and has its own -n. */
export const command = (text, props = {}) => h("code.command", props, text.replace(/(?= -- )|$/, () => ` --server ${server}`));

/** The registry's advice quotes code in backticks. */
export const withCommands = (advice) =>
  advice.split("`").map((part, i) => (i % 2 === 0 ? part : part.startsWith("kvregistry ") ? command(part) : h("code", part)));
