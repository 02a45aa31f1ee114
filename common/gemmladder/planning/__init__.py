"""From the arguments of a call to a plan. Nothing here touches a GPU's memory."""
