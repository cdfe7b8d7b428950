mod environments;
mod meetings;
