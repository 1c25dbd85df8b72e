"""Messages that did not arrive: waiting in an org's fail queue, parked, or caught without a route."""
