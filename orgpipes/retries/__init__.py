"""Failed messages: those waiting in an org's fail queue, and those set aside in its parking queue."""
