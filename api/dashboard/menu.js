// A closed menu changes its value with each arrow key. Menus that lead somewhere must wait for Enter.

/** Returns the handlers of a select that calls choose once a value is picked, and otherwise shows resting(). */
export function menuHandlers(resting, choose) {
  const commit = (select) => {
    const { value } = select;
    select.value = resting();
    if (value !== resting()) choose(value);
  };
  // The change that a key causes comes in the same task. A key in an open menu does not get here.
  const noteKey = ({ target }) => {
    target.dataset.browsing = "true";
    setTimeout(() => delete target.dataset.browsing);
  };
  return {
    onkeypress: noteKey,
    onkeydown: (event) => {
      noteKey(event);
      if (event.key !== "Enter" || event.target.value === resting()) return;
      event.preventDefault();
      commit(event.target);
    },
    onchange: ({ target }) => {
      if (!target.dataset.browsing) commit(target);
    },
    onblur: ({ target }) => {
      target.value = resting();
    },
  };
}
