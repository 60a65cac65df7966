// The registry's clock. Its times are compared with that, as the browser's may be hours off.

// The Date header has whole seconds, and takes time to arrive.
const TOLERANCE_MS = 3000;
let offset = 0;

export const now = () => Date.now() + offset;

export function setClock(dateHeader) {
  const told = Date.parse(dateHeader);
  if (Math.abs(told - now()) > TOLERANCE_MS) offset = told - Date.now();
}
